"""Shrunk architectures of transformers and timm, each with its data and its tower."""

import torch
import torch.nn.functional as F

EXAMPLES, WORDS, LENGTH = 12, 40, 8
TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = TEXT | {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
PAIRS = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PAIRS |= {"decoder_start_token_id": 1}
BART = PAIRS | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 16)]
}
T5 = PAIRS | {"d_ff": 16, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
VIT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
WAVES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WAVES |= {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embedding_groups": 2}
WAVES |= {"num_conv_pos_embeddings": 4, "mask_time_length": 2}

# By model type: the head, and the configuration.
TRANSFORMERS = {
    "gpt2": ("CausalLM", TEXT),
    "llama": ("CausalLM", TEXT | {"attention_dropout": 0.1}),
    "mistral": ("CausalLM", TEXT | {"sliding_window": 4}),
    "qwen2": ("CausalLM", TEXT),
    "qwen3": ("CausalLM", TEXT | {"head_dim": 8}),
    "gemma2": ("CausalLM", TEXT | {"head_dim": 8}),
    "phi3": ("CausalLM", TEXT),
    "gpt_neox": ("CausalLM", TEXT),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 16, "word_embed_proj_dim": 16}),
    "bloom": ("CausalLM", TEXT),
    "mixtral": ("CausalLM", EXPERTS | {"num_local_experts": 4, "router_jitter_noise": 0.1}),
    "qwen2_moe": (
        "CausalLM",
        EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    ),
    "qwen3_moe": ("CausalLM", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8}),
    "olmoe": ("CausalLM", EXPERTS | {"num_experts": 4}),
    "granitemoe": ("CausalLM", EXPERTS | {"num_local_experts": 4}),
    "phimoe": ("CausalLM", EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": ("CausalLM", EXPERTS | {"num_local_experts": 4, "head_dim": 8}),
    "mamba": ("CausalLM", TEXT | {"state_size": 4}),
    "mamba2": ("CausalLM", TEXT | {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4}),
    "falcon_mamba": ("CausalLM", TEXT | {"state_size": 4}),
    "bert": ("MaskedLM", TEXT),
    "roberta": ("MaskedLM", TEXT),
    "distilbert": ("MaskedLM", TEXT | {"hidden_dim": 16}),
    "deberta-v2": ("MaskedLM", TEXT),
    "modernbert": ("MaskedLM", TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "t5": ("Seq2SeqLM", T5),
    "bart": ("Seq2SeqLM", BART),
    "marian": ("Seq2SeqLM", BART | {"decoder_vocab_size": WORDS}),
    "vit": ("ImageClassification", VIT),
    "dinov2": ("ImageClassification", VIT),
    "swin": (
        "ImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    ),
    "convnext": ("ImageClassification", {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2}),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}),
    "whisper": (
        "SpeechSeq2Seq",
        BART | {"num_mel_bins": 8, "max_source_positions": 8, "suppress_tokens": None, "begin_suppress_tokens": None},
    ),
    "wav2vec2": ("CTC", WAVES),
    "hubert": ("CTC", WAVES),
}
TIMM = {
    "resnet10t": {"channels": (8, 8, 8, 8), "drop_path_rate": 0.1},
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 12, "depth": 2, "drop_path_rate": 0.1},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 6,
        "depths": (1, 1),
        "num_heads": (1, 2),
        "window_size": 2,
    },
    "convnext_atto": {"dims": (8, 8, 8, 8), "depths": (1, 1, 1, 1)},
    "test_efficientnet": {"drop_rate": 0.2},
    "mobilenetv3_small_050": {},
    "regnetx_002": {},
    "levit_128s": {"img_size": 64, "embed_dim": (16, 32, 32), "key_dim": 8, "depth": (1, 1, 1), "num_heads": (1, 2, 2)},
    "mobilevit_xxs": {},
    "eva02_tiny_patch14_224": {"img_size": 28, "embed_dim": 24, "depth": 2},
    "beit_base_patch16_224": {"img_size": 32, "embed_dim": 12, "depth": 2, "num_heads": 2},
    "test_nfnet": {},
}


def of_transformers(model, inputs, labels):
    """With the hidden states, which a model begins to record at its first such call."""
    out = model(inputs, labels=labels, output_hidden_states=True)
    states = getattr(out, "hidden_states", None) or out.decoder_hidden_states
    assert len(states) > 1
    assert not getattr(model.config, "output_router_logits", False) or out.aux_loss > 0
    return out.loss + sum(state.square().mean() for state in states) / 10


def of_timm(model, images, labels):
    return F.cross_entropy(model(images), labels)


def build(name):
    """The model, its tower and its data."""
    torch.manual_seed(0)
    words, classes = torch.randint(3, WORDS, (EXAMPLES, LENGTH)), torch.randint(2, (EXAMPLES,))
    if name in TIMM:
        import timm

        size = TIMM[name].get("img_size", 32)
        return (
            timm.create_model(name, num_classes=2, **TIMM[name]),
            of_timm,
            (torch.randn(EXAMPLES, 3, size, size), classes),
        )
    import transformers

    head, options = TRANSFORMERS[name]
    model = getattr(transformers, f"AutoModelFor{head}").from_config(transformers.AutoConfig.for_model(name, **options))
    shapes = {"ImageClassification": (3, 32, 32), "SpeechSeq2Seq": (8, 16), "CTC": (400,)}
    inputs = torch.randn(EXAMPLES, *shapes[head]) if head in shapes else words
    return model, of_transformers, (inputs, classes if head == "ImageClassification" else words)
