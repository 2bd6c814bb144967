model:
  class_path: DQN
  init_args:
    total_timesteps: 100_000
    learning_rate: {kind: linear, start: 1e-3}
    recurrent: gru
    recurrent_size: 32
    sequence_length: 8
    burn_in: 8
    train_freq: 1
data:
  env: lit_rl/CartPole-v0
  env_kwargs: {velocities: false}
  num_envs: 8
