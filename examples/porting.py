"""Finds two bugs in a bfloat16 port of SmolLM2. Needs `pip install transformers`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchclose

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "One weight may be transposed, or a scale forgotten, and every later layer inherits it."

tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
port = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
print(torchclose.compare_modules(port, reference, kwargs=tokens), end="\n\n")

projection = port.model.layers[12].self_attn.o_proj
projection.weight.data = projection.weight.data.T.contiguous()
port.model.layers[20].self_attn.scaling = 1.0
print(torchclose.compare_modules(port, reference, kwargs=tokens))
