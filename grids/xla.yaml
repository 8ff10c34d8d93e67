# The front page's XLA row. Run it with: scripts/xla sweep grids/xla.yaml
recipes: [xla]
parameters:
  device: cpu
  steps: 3
