"""`python -m opera_cli`, the form of the command that torchrun and accelerate can launch."""

from opera_cli.main import main

main()
