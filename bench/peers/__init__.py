"""What we are compared with. No peer calls opera_kernels to compute what it is timed on."""
