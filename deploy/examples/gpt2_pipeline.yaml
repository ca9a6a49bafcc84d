# GPT-2 on four workers, with tensor parallelism and a zero-bubble pipeline. Open the trace of
# steps 5 to 7 in Perfetto to see the schedule.
name: gpt2-pipeline
model:
  gpt2: {vocab_size: 256, n_positions: 128, n_embd: 128, n_layer: 4, n_head: 4}
data:
  train:
    - {path: ../../docs/jobs.md, weight: 3}
    - {path: ../../proto/lockstep/v1/job.proto, weight: 1}
parallelism: {tp: 2, pp: 2, schedule: zbv, sequence_parallel: true}
training: {steps: 50, global_batch_size: 16, micro_batch_size: 2}
optimizer: {learning_rate: 1e-3, warmup_steps: 5, decay: wsd}
trace: {path: ../../out/gpt2-pipeline.trace.json, first_step: 5}
