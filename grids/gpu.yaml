# Every page but XLA's on NCCL, for a box with eight GPUs. Nothing falls back to the CPU.
recipes:
  [ddp, ddp_optimizer, training_loop, fsdp2, fsdp1, checkpoints, tensor_parallel, ddp_tp, fsdp_tp,
   torchrun, lightning, fabric, accelerate, hf_trainer, ray_train, deepspeed, megatron,
   your_script, cuda_graphs, pipeline, context_parallel, expert_parallel, in_graph, lora,
   startup, recompiles, graph_breaks, optimizers, activation_checkpointing, variable_length,
   loss_normalization, diffusion, trl]
parameters:
  device: cuda
  dist_backend: nccl
  variant_backend: inductor
---
# A 1B-parameter Llama on the sharded pages.
recipes: [fsdp2, tensor_parallel, fsdp_tp]
parameters:
  model: llama
  device: cuda
  dist_backend: nccl
  steps: 2
time_limit: 7200
---
# The accuracy sweep, with the models at full size.
recipes: [real_models]
parameters:
  model: [vit, resnet50, bert, t5, t5_large, gpt2_large]
  backend: [eager, aot_eager, inductor]
  optimize_ddp: [false, true]
  device: cuda
  dist_backend: nccl
  steps: 2
exclude:
  - { backend: eager, optimize_ddp: true }
---
# The speed of each order, against world size and batch size. A cell keeps seven copies of the
# model on each GPU, and compiles six of them from an empty cache.
recipes: [overlap]
parameters:
  model: bert
  world_size: [1, 2, 4]
  batch_size: [2, 4, 8]
  precision: bf16
  device: cuda
  dist_backend: nccl
  steps: 2
time_limit: 7200
