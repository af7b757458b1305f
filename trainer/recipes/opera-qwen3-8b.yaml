# OPERA (arXiv 2606.25757) on Qwen3-8B, with its authors' settings. The step counts and the sft section are ours.
model: Qwen/Qwen3-8B
max_prompt_tokens: 6144
max_new_tokens: 10240
sample_batch: 16
reward: opera
reward_options: {min_answer_ratio: 0.25}

synth: {temperature: 0.6, top_p: 0.95, top_k: 20, branches: 4, max_reflections: 20}

sft:
  form: traces
  steps: 312  # One pass over 20,000 traces.
  prompts_per_step: 64
  learning_rate: 1.0e-5
  schedule: cosine
  warmup_steps: 20
  micro_batch_tokens: 16384
  gradient_checkpointing: true

rl:
  steps: 300
  prompts_per_step: 64
  group_size: 16
  learning_rate: 1.0e-6
  temperature: 1.0
  clip: 0.2
  kl: 0.001
  micro_batch_tokens: 16384
  gradient_checkpointing: true
  save_every: 10

eval: {}
