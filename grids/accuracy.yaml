# The five-way accuracy sweep of pytorch/pytorch#88523, on its six models.
recipes: [real_models]
parameters:
  model: [vit, resnet50, bert, t5, t5_large, gpt2_large]
  backend: [eager, aot_eager, inductor]
  optimize_ddp: [false, true]
  device: cpu
  steps: 2
exclude:
  - { backend: eager, optimize_ddp: true }
