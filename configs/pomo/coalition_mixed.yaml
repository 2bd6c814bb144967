# The weights of `--pretrained coalition`. It goes on from those of coalition.yaml, with larger and less even teams.
init_from: configs/pretrained/coalition.ckpt
model:
  class_path: POMO
  init_args:
    total_instances: 12_000
    batch_size: 8
    learning_rate: {kind: linear, start: 1.5e-3, warmup: 0.02}
    variants:
      - {tasks: 24, agents_per_species: 2}
      - {tasks: 24, agents_per_species: 2, extra_skills: 0.2, max_requirement: 2}
      - {tasks: 48, agents_per_species: 5}
      - {tasks: 48, agents_per_species: 5, max_duration: 10}
    compile: true
    num_threads: 1
data:
  env: lit_rl/Coalition-v0
  env_kwargs: {tasks: 48, agents_per_species: 5}
  eval_episodes: 64
  eval_every: 2400
