#!/usr/bin/env bash
# Trains a small Llama with a real controller and two workers. `./dev demo` builds and calls this.
# Usage: demo.sh CHECKOUT GRPCURL [FILE]
set -euo pipefail

readonly ROOT=$1 GRPCURL=$2 TEXT=${3:-}
readonly BIN=$ROOT/out/bin WORK=$ROOT/out/demo
readonly MAX_TEXT_BYTES=$((64 << 20)) MIN_TEXT_BYTES=4096 MAX_HELD_OUT_BYTES=16384

fail() {
  echo "demo: $*" >&2
  exit 1
}

stop_children() {
  local pid
  trap '' INT TERM HUP
  for pid in $(jobs -pr); do kill "$pid" 2>/dev/null || true; done
  wait
}

# The last twentieth of the text is held out for validation.
split_text() {
  local all=$1 size held_out
  size=$(wc -c <"$all")
  ((size >= MIN_TEXT_BYTES)) || fail "$TEXT has $size bytes, and needs at least $MIN_TEXT_BYTES"
  held_out=$((size / 20 < MAX_HELD_OUT_BYTES ? size / 20 : MAX_HELD_OUT_BYTES))
  head -c "$((size - held_out))" "$all" >"$WORK/train.txt"
  tail -c "$held_out" "$all" >"$WORK/held_out.txt"
  rm "$all"
}

prepare() {
  mkdir -p "$WORK"
  # A second demo would clear this one's files.
  exec 9>"$WORK/lock"
  flock -n 9 || fail "another demo is using $WORK"
  if [[ -n $TEXT ]]; then
    head -c "$MAX_TEXT_BYTES" -- "$TEXT" >"$WORK/all.txt"
  else
    find "$ROOT"/{common,controller,worker} -name '*.cc' -print0 -o -name '*.h' -print0 |
      LC_ALL=C sort -z | xargs -0 cat >"$WORK/all.txt"
  fi
  split_text "$WORK/all.txt"
  rm -rf "$WORK/checkpoints" "$WORK/state"
  cat >"$WORK/job.yaml" <<'JOB'
name: demo
seed: 1
model:
  llama:
    vocab_size: 256
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 8
    num_key_value_heads: 2
data:
  train: [{path: train.txt}]
  validation: [{path: held_out.txt}]
  sequence_length: 128
parallelism: {dp: 2}
training: {steps: 100, global_batch_size: 16, micro_batch_size: 8, evaluate_every_steps: 50}
optimizer: {learning_rate: 3e-3, warmup_steps: 10, decay: cosine, min_learning_rate: 3e-4}
checkpoint: {directory: checkpoints, every_steps: 50, keep: 2}
JOB
}

# Runs a command until it succeeds, for a minute at most, as long as the daemons are up.
await() {
  local deadline=$((SECONDS + 60)) pid
  until "$@"; do
    for pid in "${daemons[@]}"; do
      kill -0 "$pid" 2>/dev/null || fail "a daemon has ended:"$'\n'"$(tail "$WORK"/*.log)"
    done
    ((SECONDS < deadline)) || fail "the daemons did not start; their logs are in $WORK"
    sleep 0.1
  done
}

workers_joined() { (($("$BIN/lockstep" workers | grep -c IDLE) == 2)); }

prepare
trap stop_children EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

: >"$WORK/controller.log"
"$BIN/lockstep-controller" --listen 127.0.0.1:0 --state-dir "$WORK/state" \
  >>"$WORK/controller.log" 2>&1 &
daemons=($!)
await grep -q '^Listening on ' "$WORK/controller.log"
LOCKSTEP_CONTROLLER=$(sed -n 's/^Listening on //p' "$WORK/controller.log")
export LOCKSTEP_CONTROLLER
for name in worker-0 worker-1; do
  "$BIN/lockstep-worker" --device cpu --name "$name" >"$WORK/$name.log" 2>&1 &
  daemons+=($!)
done
await workers_joined

id=$("$BIN/lockstep" submit "$WORK/job.yaml")
cat <<MESSAGE
A controller at $LOCKSTEP_CONTROLLER and two workers are training $WORK/job.yaml
on ${TEXT:-"Lockstep's own sources"}. To ask about the job from another terminal:

  $(printf %q "$GRPCURL") -plaintext -d '{"id": "$id"}' $LOCKSTEP_CONTROLLER lockstep.v1.ControllerService/GetJob
  $(printf %q "$BIN/lockstep") status $id --controller $LOCKSTEP_CONTROLLER

MESSAGE
# In the background, because the shell handles no signal while a command runs in the foreground.
# There it would ignore Ctrl-C, and complain of the controller that has not.
(trap - INT && exec "$BIN/lockstep" watch "$id") &
wait $!
printf '\nTo look into the checkpoint: %q inspect %q\n' "$BIN/lockstep" "$WORK/checkpoints"

sample=("$BIN/lockstep" generate "$WORK/checkpoints" --prompt $'\n' --max-tokens 127 --temperature 0.7)
printf 'A sample of what it has learned, from: %s\n' "$(printf '%q ' "${sample[@]}")"
"${sample[@]}"
