# Needs the extra `atari`. Choose another game with --data.env ale_py:ALE/Breakout-v5.
model:
  class_path: PPO
  init_args:
    total_timesteps: 10_000_000
    learning_rate: {kind: linear, start: 2.5e-4}
    n_steps: 128
    n_epochs: 4
    clip_range: {kind: linear, start: 0.1}
    ent_coef: 0.01
    normalize_rewards: false
data:
  env: ale_py:ALE/Pong-v5
  env_kwargs: {frameskip: 1, repeat_action_probability: 0}
  wrappers:
    - AtariPreprocessing
    - FrameStackObservation: {stack_size: 4}
    - ClipReward: {min_reward: -1, max_reward: 1}  # validation leaves it out
  eval_max_steps: 27_000
