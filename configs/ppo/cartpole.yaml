model:
  class_path: PPO
  init_args:
    total_timesteps: 50_000
    learning_rate: {kind: linear, start: 2e-3}
    n_steps: 32
    gamma: 0.98
    gae_lambda: 0.8
data:
  env: CartPole-v1
