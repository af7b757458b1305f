# "Likelihood-Based Reward Designs for General LLM Reasoning" (Kwiatkowski et al., 2026) on long-form data, with its settings.
# The step counts and the prompt's wording are ours. For its KL ablation, add: --kl 0.1
model: Qwen/Qwen2.5-3B-Instruct
system_prompt: >-
  Think the request through between <think> and </think>. Then put your whole reply between <answer> and </answer>,
  like this: <think>your reasoning</think><answer>your answer</answer>
max_new_tokens: 1024
reward: logprob
reward_options: {format: answer}

rl:
  <<: &optimizer
    steps: 2000
    prompts_per_step: 8
    learning_rate: 1.0e-5
    schedule: cosine
    warmup_steps: 20
    max_grad_norm: 1.0
    micro_batch_tokens: 8192
    gradient_checkpointing: true
  group_size: 4
  kl: 0

sft:
  <<: *optimizer
  form: reference

eval: {eval_samples: 32}
