"""What each recipe of docs/recipes.md is given: a published checkpoint, or a small random model.

A job returns the names that its recipe reads. It may write to the current folder.
"""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "the of and to in is that it was for on are as with they at be this have from".split()
SMALL = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 0}
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"


def sentences(count, longest):
    """Their lengths are spread evenly, from a quarter of `longest` words to all of it."""
    rng = random.Random(0)
    lengths = (rng.randint(longest // 4, longest) for _ in range(count))
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


def tokenizer_of(name, small, **settings):
    if not small:
        found = hf.AutoTokenizer.from_pretrained(name, **settings)
        found.pad_token = found.pad_token or found.eos_token
        return found
    words = Tokenizer(models.WordLevel({x: i for i, x in enumerate(["[PAD]", *WORDS])}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", **settings)


def language_model(name, small, layers=1):
    if small:
        sizes = {"num_hidden_layers": layers, "num_key_value_heads": 1}
        config = hf.LlamaConfig(**SMALL, **sizes, initializer_range=0.1)
        return hf.LlamaForCausalLM(config).eval()
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def encoder(kind, name, small):
    """The name of one."""
    if small:
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = hf.BertConfig(**SMALL, **rates, num_hidden_layers=1)
        kind.from_config(config).save_pretrained(name := "encoder")
        tokenizer_of(name, small).save_pretrained(name)
    return name


def fine_tuning(small, name=DISTILGPT2):
    tokenizer = tokenizer_of(name, small)
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "use_cpu": True}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    texts, multiple = (sentences(12, 48), None) if small else (sentences(4, 128), 128)
    return {
        "model": language_model(name, small, layers=2),
        "dataset": [tokenizer(x) for x in texts],
        "collator": hf.DataCollatorForLanguageModeling(
            tokenizer, mlm=False, pad_to_multiple_of=multiple
        ),
        "settings": settings,
    }


def generation(small, name=DISTILGPT2):
    model, tokenizer = language_model(name, small), tokenizer_of(name, small, padding_side="left")
    model.generation_config.update(do_sample=False, eos_token_id=None)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    prompts = tokenizer(sentences(4, 16 if small else 64), padding=True, return_tensors="pt")
    return {"model": model, "prompts": {x: prompts[x] for x in ("input_ids", "attention_mask")}}


def classification(small, name=DISTILBERT):
    name = encoder(hf.AutoModelForSequenceClassification, name, small)
    return {"name": name, "texts": sentences(40 if small else 32, 64)}


def embedding(small, name=MINILM):
    return {"name": encoder(hf.AutoModel, name, small), "texts": sentences(72, 64)}


def diffusion(small, name="google/ddpm-cifar10-32"):
    import diffusers

    if small:
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        sizes = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
        unet = diffusers.UNet2DModel(16, **blocks, **sizes).eval()
        pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    else:
        pipe = diffusers.DDPMPipeline.from_pretrained(name)
    pipe.set_progress_bar_config(disable=True)
    return {"pipe": pipe}


def vision(small, name="resnet18.a1_in1k"):
    import timm

    if small:
        sizes = {"img_size": 64, "embed_dim": 64, "depth": 1, "num_heads": 2}
        model = timm.create_model("vit_tiny_patch16_224", **sizes)
    else:
        model = timm.create_model(name, pretrained=True)
    return {"model": model, "images": torch.randn(8, 3, *[64 if small else 224] * 2)}


def classifier_training(small, name=DISTILBERT):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    kind = hf.AutoModelForSequenceClassification
    name = encoder(kind, name, small)
    batch = _padded(name, sentences(8, 64)) | {"labels": torch.arange(8) % 2}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return {
        "module": Classifier(
            kind.from_pretrained(name, problem_type="single_label_classification")
        ),
        "loader": torch.utils.data.DataLoader([batch] * 2, batch_size=None),
        "settings": {"max_epochs": 1, "accelerator": "cpu", "enable_model_summary": False, **quiet},
    }


class _Pooled(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def packaging(small, name=MINILM):
    name = encoder(hf.AutoModel, name, small)
    model = _Pooled(hf.AutoModel.from_pretrained(name)).eval()
    return {"model": model, "inputs": tuple(_padded(name, sentences(16, 64)).values())}


def _padded(name, texts):
    batch = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return {x: batch[x] for x in ("input_ids", "attention_mask")}
