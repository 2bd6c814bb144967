model:
  class_path: POMO
  init_args:
    total_instances: 80_000
    batch_size: 16
    learning_rate: {kind: linear, start: 4e-3, warmup: 0.02}
    attention: {width: 32, layers: 1, heads: 2, hidden: 64, state_layers: [32, 16]}
    num_threads: 1
data:
  env: lit_rl/Coalition-v0
  eval_episodes: 256
