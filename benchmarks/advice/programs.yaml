# The public programs of run.py. Each `line` and `one_process` is what follows `python`.
mingpt:
  repository: pytorch/examples
  commit: 77f55b912142e11fcfdf5b530231fb9c52f181e8
  folder: distributed/minGPT-ddp/mingpt
  emulated: true
  environment:
    PYTHONPATH: '{root}/site'
  line: main.py data_config.path=tiny.txt data_config.truncate=1.0 gpt_config.n_layer=4 gpt_config.n_head=4
    gpt_config.n_embd=128 trainer_config.batch_size=4 trainer_config.data_loader_workers=0 trainer_config.use_amp=False
litgpt:
  repository: Lightning-AI/litgpt
  commit: 26857050fe3ff627cd714fe92f5838f51a3d5efa
  folder: .
  emulated: true
  environment:
    PYTHONPATH: '{root}/site:{source}'
  line: -m litgpt finetune_full checkpoints/tiny --precision 32-true --data JSON --data.json_path
    tiny-data --data.num_workers 0 --train.micro_batch_size 4 --train.global_batch_size 8 --devices
    2
  one_process: -m litgpt finetune_full checkpoints/tiny --precision 32-true --data JSON --data.json_path
    tiny-data --data.num_workers 0 --train.micro_batch_size 4 --train.global_batch_size 8 --devices
    1 --train.max_steps 5
torchvision:
  repository: pytorch/vision
  commit: 7af698794eded568735f9519593603c1ec889eba
  folder: references/classification
  emulated: true
  environment:
    PYTHONPATH: '{root}/site'
  line: train.py --model resnet18 --batch-size 16 --workers 0 --train-crop-size 32 --val-crop-size
    32 --val-resize-size 36 --data-path tiny-data
  one_process: train.py --model resnet18 --device cpu --batch-size 16 --workers 0 --train-crop-size
    32 --val-crop-size 32 --val-resize-size 36 --data-path few-data --epochs 1
diffusers:
  repository: huggingface/diffusers
  commit: 58eb52c0803ea9af3abec60841c2a093bdf1f951
  folder: examples/unconditional_image_generation
  emulated: false
  environment:
    PYTHONPATH: '{root}/site:{root}/site-wandb'
    ACCELERATE_USE_CPU: 'true'
    WANDB_MODE: disabled
    WANDB_ERROR_REPORTING: 'false'
  line: train_unconditional.py --model_config_name_or_path tiny-unet --resolution 16 --train_batch_size
    8 --output_dir out --logger wandb --eval_batch_size 1 --ddpm_num_inference_steps 2 --train_data_dir
    tiny-data
  one_process: train_unconditional.py --model_config_name_or_path tiny-unet --resolution 16 --train_batch_size
    8 --output_dir out --logger wandb --eval_batch_size 1 --ddpm_num_inference_steps 2 --train_data_dir
    few-data --num_epochs 1
nanogpt:
  repository: karpathy/nanoGPT
  commit: 3adf61e154c3fe3fca428ad6bc3818b27a3b8291
  folder: .
  emulated: true
  environment:
    PYTHONPATH: '{root}/site'
  line: train.py --compile=False --dtype=float32 --dataset=tiny --n_layer=4 --n_head=4 --n_embd=128
    --block_size=128 --batch_size=8 --gradient_accumulation_steps=2 --eval_iters=1 --backend=gloo
  one_process: train.py --compile=False --dtype=float32 --dataset=tiny --n_layer=4 --n_head=4 --n_embd=128
    --block_size=128 --batch_size=8 --gradient_accumulation_steps=2 --eval_iters=1 --device=cpu --max_iters=4
llama2c:
  repository: karpathy/llama2.c
  commit: 350e04fe35433e6d2941dce5a1f53308f87058eb
  folder: .
  emulated: true
  environment:
    PYTHONPATH: '{root}/site'
  line: train.py --compile=False --dtype=float32 --vocab_source=custom --vocab_size=512 --dim=128
    --n_layers=4 --n_heads=4 --n_kv_heads=4 --max_seq_len=128 --batch_size=4 --eval_iters=1
  one_process: train.py --compile=False --dtype=float32 --vocab_source=custom --vocab_size=512 --dim=128
    --n_layers=4 --n_heads=4 --n_kv_heads=4 --max_seq_len=128 --batch_size=4 --eval_iters=1 --device=cpu
    --max_iters=4
