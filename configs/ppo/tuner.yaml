# The weights of `tune --method pretrained`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 600_000
    learning_rate: {kind: linear, start: 4e-3}
    n_steps: 47
    batch_size: 512
    n_epochs: 2
    gamma: 0.95
    gae_lambda: 0.8
    net_arch: [32]
    compile: false
    num_threads: 1
data:
  env: lit_rl.tuning.probing:Probing
  num_envs: 128
  eval_episodes: 256
  eval_every: 150_000
