model:
  class_path: POMO
  init_args:
    total_instances: 240_000
    batch_size: 32
    learning_rate: {kind: linear, start: 1.5e-3, warmup: 0.02}
    ent_coef: {kind: linear, start: 0.01}
    attention: {decoder_hidden: 64}
    num_threads: 1
data:
  env: lit_rl/TSP-v0
  eval_episodes: 256
