# The weights of `--pretrained workflow`. It goes on from those of workflow.yaml, with prices and more shapes.
init_from: configs/pretrained/workflow.ckpt
model:
  class_path: PPO
  init_args:
    total_timesteps: 2_500_000
    learning_rate: {kind: linear, start: 1.5e-3}
    n_steps: 40
data:
  env: lit_rl/Workflow-v0
  env_kwargs:
    tasks: 40
    mixed: true
  num_envs: 256
  eval_episodes: 256
  eval_every: 500_000
best: {monitor: val/cost_ratio, mode: min}
