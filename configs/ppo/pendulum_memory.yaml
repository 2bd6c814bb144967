model:
  class_path: PPO
  init_args:
    total_timesteps: 100_000
    recurrent: lstm
    recurrent_size: 64
    sequence_length: 8
    n_steps: 200
    batch_size: 128
    gamma: 0.95
    gae_lambda: 0.9
    vf_coef: 2
    use_sde: true
    sde_sample_freq: 4
    log_std_init: -1.5
data:
  env: lit_rl/Pendulum-v0
  env_kwargs: {velocities: false}
