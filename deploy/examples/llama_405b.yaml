# The shape of Llama 3 405B, to try the planner on:
#   lockstep plan llama_405b.yaml --workers 16384 --hardware h100
name: llama-405b
model:
  llama:
    vocab_size: 128256
    hidden_size: 16384
    intermediate_size: 53248
    num_hidden_layers: 126
    num_attention_heads: 128
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_theta: 500000
data:
  train: [{path: corpus.bin}]
  sequence_length: 8192
parallelism: {auto: true}
training: {steps: 1000, global_batch_size: 2048, precision: bf16}
