# What has never run on a GPU, with the most important first. scripts/one-gpu runs these
# compile-cookbook commands, several at a time, and stops whatever is left at the time limit.
time_limit: 600
commands:
  - check --world-size 1 examples/train_loss_normalization.py
  - check --world-size 1 examples/train_checkpoints.py
  - compare --world-size 1 examples/train_ddp.py examples/train_fsdp2.py
  - advise --world-size 1 examples/train_ddp.py
  - check --quick --world-size 1 examples/train_ddp.py
  - check --quick --world-size 1 examples/train_fsdp2.py
  - check --quick --world-size 1 examples/train_cuda_graphs.py
  - check --quick --world-size 1 examples/train_lora.py
  - check --quick --world-size 1 examples/train_trl.py
  - check --quick --world-size 1 examples/train_diffusion.py
  - run hf_trainer -p world_size 1 --only torch_compile_argument
  - run accelerate -p world_size 1 --only compile_in_place
  - run lightning -p world_size 1 --only in_configure_model
  - run fabric -p world_size 1 --only in_place
  - run deepspeed -p world_size 1 --only zero2
  - run ray_train -p world_size 1 --only compile_then_prepare
  - run variable_length -p world_size 1 --only packed_flex
  - check --quick --world-size 1 examples/train_optimizers.py
  - check --quick --world-size 1 examples/train_activation_checkpointing.py
  - check --quick --world-size 1 examples/train_variable_length.py
  - check --quick --world-size 1 examples/train_graph_breaks.py
  - check --quick --world-size 1 examples/train_fsdp1.py
  - check --quick --world-size 1 examples/train_training_loop.py
  - check --quick --world-size 1 examples/train_recompiles.py
