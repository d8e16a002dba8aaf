"""Published checkpoints at full depth and in their default configuration, served and trained.

A maker returns (module, args); the module returns one tensor.
"""

import torch
import transformers as hf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SERVED, TRAINED = {}, {}


def served(make):
    SERVED[make.__name__] = make
    return make


def trained(make):
    TRAINED[make.__name__] = make
    return make


class Call(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args):
        return self.call(self.model, *args)


def tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def mean_pooled(model, ids, mask):
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@served
def minilm_embeddings():
    model = hf.AutoModel.from_pretrained(MINILM)
    return Call(model, mean_pooled).eval(), (tokens(8, 128), torch.ones(8, 128, dtype=torch.long))


@served
def bert_ner_one_sentence():
    model = hf.AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER")
    return Call(model, lambda m, ids: m(input_ids=ids).logits).eval(), (tokens(1, 32),)


@served
def vit_base():
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Call(model, lambda m, x: m(pixel_values=x).logits).eval(), (torch.randn(1, 3, 224, 224),)


@served
def whisper_encoder():
    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Call(model, lambda m, x: m(x).last_hidden_state).eval(), (torch.randn(1, 80, 3000),)


@served
def resnet50():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Call(model, lambda m, x: m(pixel_values=x).logits).eval(), (torch.randn(1, 3, 224, 224),)


@served
def distilgpt2_prompt():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def call(m, ids):
        return m(input_ids=ids, use_cache=False, logits_to_keep=1).logits

    return Call(model, call).eval(), (tokens(1, 256),)


@trained
def minilm_classifier():
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINILM)

    def call(m, ids, mask, labels):
        return m(input_ids=ids, attention_mask=mask, labels=labels).loss

    return Call(model, call).train(), (
        tokens(8, 128),
        torch.ones(8, 128, dtype=torch.long),
        torch.randint(2, (8,)),
    )


@trained
def distilgpt2_language_model():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return Call(model, lambda m, ids: m(input_ids=ids, labels=ids, use_cache=False).loss).train(), (
        tokens(1, 512),
    )


@trained
def t5_small():
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")

    def call(m, ids, labels):
        return m(input_ids=ids, labels=labels, use_cache=False).loss

    return Call(model, call).train(), (tokens(2, 384), tokens(2, 64))
