# Every stage on a laptop: synth, sft, rl and eval with a 135M model. `make train-demo` runs it on examples/train.
# It shows the pipeline at work; a model of this size does not learn to reason.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: Weigh both sides, then answer briefly.
max_new_tokens: 72
reasoning_budget: 40
reward: opera
reward_options: {min_answer_ratio: 0.25}

synth: {max_reflections: 2}

sft:  # The model has no think tags of its own, and these steps teach them.
  steps: 24
  prompts_per_step: 2
  learning_rate: 1.0e-4
  schedule: cosine
  warmup_steps: 2
  save_every: 0

rl:
  steps: 16
  prompts_per_step: 2
  group_size: 4
  learning_rate: 1.0e-5
  save_every: 0
  samples_every: 4

eval: {eval_samples: 4}
