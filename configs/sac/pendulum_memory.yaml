model:
  class_path: SAC
  init_args:
    total_timesteps: 40_000
    learning_rate: {kind: linear, start: 3e-3}
    recurrent: lstm
    recurrent_size: 32
    sequence_length: 4
    burn_in: 8
    batch_size: 64
    tau: 0.02
    gamma: 0.98
    normalize_observations: true
    layer_norm: true
    net_arch: [64, 64]
data:
  env: lit_rl/Pendulum-v0
  env_kwargs: {velocities: false}
  num_envs: 4
