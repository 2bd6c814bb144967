# The weights of `--pretrained cvrp`. It goes on from those of cvrp20.yaml, with larger and less even instances.
init_from: configs/pretrained/cvrp20.ckpt
model:
  class_path: POMO
  init_args:
    total_instances: 16_000
    batch_size: 8
    group_size: 12
    learning_rate: {kind: linear, start: 5e-4, warmup: 0.02}
    ent_coef: 0
    variants: [{customers: 50}, {customers: 120}]
    compile: true
    num_threads: 1
data:
  env: lit_rl/CVRP-v0
  env_kwargs: {customers: 120, mixed: true}
  eval_episodes: 64
  eval_every: 4000
