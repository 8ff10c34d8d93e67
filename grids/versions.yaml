# The core orders and their traps. scripts/versions runs this under each torch release.
recipes:
  [ddp, fsdp2, fsdp1, tensor_parallel, ddp_tp, fsdp_tp, pipeline, context_parallel, expert_parallel,
   in_graph, lora]
keep_going: true
parameters:
  backend: aot_eager
  device: cpu
  steps: 2
