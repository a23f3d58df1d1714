"""Language models of a few thousand random weights, saved as real ones are. Their tokens are bytes."""

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_tokenizer(template=TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": "<|end|>", "pad_token": "<|end|>", "bos_token": "<|start|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def tiny_model(kind="llama", seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 258, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 1}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | heads | tokens | {"initializer_range": 0.3} | settings)
    return AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(folder, kind="llama", seed=0, template=TEMPLATE, **settings):
    tiny_model(kind, seed, **settings).save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder
