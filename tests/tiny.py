"""Tiny random models and a small tokenizer, built without the network."""

import torch

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "<think>\nFirst, add the numbers.\n\nWait, but that is wrong. Hmm, let me think.\n</think>\n\nThe answer is 12.",
    "However, the user asks for a short story about football. <answer>football</answer> system assistant",
    "等等，让我想想。不过答案是十二。",
]


def tiny_tokenizer():
    """Byte-level BPE with a chat template. Both the template and the tokenizer add BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<s>", "<|im_end|>", "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def tiny_model(model_type="llama", *, seed=0, attn_implementation="eager", **overrides):
    """A float32 model in eval mode, with weights large enough that the context matters to the result."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": 416,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(model_type, **settings | overrides)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation).eval()


def plain_logprobs(model, context, reference, temperature=1.0):
    """log P(reference token | everything before it), from one ordinary forward pass."""
    ids = torch.tensor([[*context, *reference]], device=model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, len(context) - 1 :].float()
    return (logits / temperature).log_softmax(-1).gather(-1, ids[0, len(context) :, None])[:, 0]
