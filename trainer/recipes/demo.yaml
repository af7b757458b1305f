model: x
rl: {}
