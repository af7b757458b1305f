# "Likelihood-Based Reward Designs for General LLM Reasoning" (Kwiatkowski et al., 2026) on maths, with its settings.
# The step counts and the prompt's wording are ours. For Base RL, add: --reward verifier --reward-options '{"exact": true}'
model: Qwen/Qwen2.5-3B-Instruct
system_prompt: >-
  Work the problem out between <think> and </think>. Then put the final answer alone between <answer> and </answer>,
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
  group_size: 32
  kl: 0.001

sft:
  <<: *optimizer
  form: reference

eval: {eval_samples: 32}
