#!/usr/bin/env bash
# Trains on a Spot TPU VM or pod slice, and makes a new one to go on whenever it is
# preempted or restarted.
#
# Usage: ops/tpu-vm.sh [--dry_run] NAME ZONE TPU_TYPE TRAIN_FLAGS...
#   ops/tpu-vm.sh summarizer us-west4-a v5litepod-8 --params=base --model_dir=gs://bucket/run \
#     --param_overrides=train_pattern=gs://bucket/train.jsonl
#
# Run it where it can stay up, with gcloud signed in. It sends the commit that is checked out, and
# deletes the VM when it ends. TPU_RUNTIME names another image, MAX_STARTS limits the starts (50),
# MAX_FAILURES those that end with the trainer's status 1, which means "try again" (3), and
# PAUSE_SECS is the time between looks (60).
set -euo pipefail

fail() { echo "Error: $*" >&2; exit 2; }

dry_run=false
if [ "${1-}" = --dry_run ]; then dry_run=true; shift; fi
[ $# -ge 4 ] || fail "Pass NAME ZONE TPU_TYPE and the flags of pegasus train."
name=$1 zone=$2 type=${3/v5e/v5litepod}
shift 3
flags=("$@")
pause=${PAUSE_SECS:-60}

size=${type#*-}
[[ $size =~ ^[1-9][0-9]*$ ]] || size=0
case $type in
  v2-* | v3-*) runtime=tpu-ubuntu2204-base devices=$size a_host=8 ;;
  v4-*) runtime=tpu-ubuntu2204-base devices=$((size / 2)) a_host=4 ;;
  v5p-*) runtime=v2-alpha-tpuv5 devices=$((size / 2)) a_host=4 ;;
  v5litepod-*) runtime=v2-alpha-tpuv5-lite devices=$size a_host=8 ;;
  v6e-*) runtime=v2-alpha-tpuv6e devices=$size a_host=8 ;;
  *) devices=0 ;;
esac
((devices)) || fail "$type is not a known TPU. Name one such as v4-8 or v5litepod-16."
model_shards=1
if [[ " ${flags[*]} " =~ \ --model_shards[=\ ]([1-9][0-9]*)\  ]]; then model_shards=${BASH_REMATCH[1]}; fi
requirements="requirements-tpu.txt"
if [[ " ${flags[*]} " =~ \ --engine[=\ ]tensorflow\  ]] && ((devices > a_host)); then
  fail "$type has several hosts, which only JAX joins. Leave out --engine=tensorflow."
elif [[ " ${flags[*]} " =~ \ --(engine[=\ ]jax|sharding[=\ ]fsdp)\  ]] ||
  ((model_shards > 1 || devices > a_host)); then
  requirements="requirements-jax-tpu.txt"
fi
[[ " ${flags[*]}" == *" --model_dir=gs://"* ]] ||
  fail "A preempted VM loses its disk. Pass --model_dir=gs://BUCKET/RUN."

# gcloud refuses to reach several hosts at once if a running ssh-agent has keys, but not its key.
key=$HOME/.ssh/google_compute_engine
if ((devices > a_host)) && ! $dry_run && held=$(ssh-add -l 2>/dev/null); then
  [ -e "$key" ] || fail "gcloud has no SSH key yet. Run: ssh-keygen -t rsa -f $key && ssh-add $key"
  read -r _ fingerprint _ < <(ssh-keygen -lf "$key")
  [[ $held == *"$fingerprint"* ]] || fail "ssh-agent lacks gcloud's key. Run: ssh-add $key"
fi

tpu() {
  local command=(gcloud compute tpus tpu-vm "$@" "--zone=$zone" --quiet)
  if $dry_run; then echo "${command[*]@Q}" >&2; else "${command[@]}"; fi
}
on_vm() { tpu ssh "$name" "--command=$1" "--worker=${2:-0}"; }
state() { tpu describe "$name" "--format=value(state)" 2>/dev/null || true; }

# Detached, so that a dropped connection does not end it.
train="pegasus-trainer/.venv/bin/pegasus train --use_tpu --num_shards=$((devices / model_shards)) ${flags[*]@Q}"
train="$train; echo \$? >status.new; mv status.new status"
# It holds a lock for as long as it lives. A free lock and no status mean that the VM has restarted.
start="exec 9>running && flock 9 && { setsid bash -c ${train@Q} >train.log 2>&1 </dev/null & }"
look="tail -n 1 train.log >&2; flock -n running sh -c 'cat status 2>/dev/null || echo lost'; true"
most_unanswered=30
# The images' own Python is too old.
install="mkdir -p pegasus-trainer && tar -xf source.tar -C pegasus-trainer && cd pegasus-trainer &&
python3 -m pip install --quiet --user uv && python3 -m uv venv --python 3.11 .venv &&
python3 -m uv pip install --quiet --python .venv -r $requirements &&
python3 -m uv pip install --quiet --python .venv --no-deps ."

# Sets `status` to that of the run, or leaves it empty if the VM went first.
one_start() {
  status=
  tpu create "$name" "--accelerator-type=$type" "--version=${TPU_RUNTIME:-$runtime}" --spot || return 0
  if ! { tpu scp "$scratch/source.tar" "$name:source.tar" --worker=all &&
    on_vm "$install" all && on_vm "$start" all; }; then
    [ "$(state)" != READY ] || fail "Setting $name up failed; see above."
    return 0
  fi
  if $dry_run; then status=0; fi
  # All the hosts of a slice end alike, so watching one is enough.
  local unanswered=0
  while [ -z "$status" ]; do
    sleep "$pause"
    if status=$(on_vm "$look"); then
      unanswered=0
    elif gone || ((++unanswered >= most_unanswered)); then
      status=
      return 0
    fi
  done
  on_vm "tail -n 20 train.log" all || true
}

# No answer may be our own network's fault, so only a list without the VM counts as its end.
gone() {
  local states
  states=$(tpu list "--filter=name~/$name\$" "--format=value(state)") && [ "$states" != READY ]
}

$dry_run || [ -z "$(state)" ] || fail "$name exists, and this script deletes its VM. Choose another name."
scratch=$(mktemp -d)
trap 'tpu delete "$name" || true; rm -r "$scratch"' EXIT
git -C "$(dirname "$0")/.." archive --output="$scratch/source.tar" HEAD

failures=0
for ((attempt = 1; attempt <= ${MAX_STARTS:-50}; attempt++)); do
  one_start
  case $status in
    # 129 and 143 are the trainer's own stop, on the signals that come before a shutdown.
    "" | lost | 129 | 143) cause="$name was preempted, restarted or could not be had" ;;
    1)
      ((++failures < ${MAX_FAILURES:-3})) || exit 1
      cause="the trainer met a failure that may pass" ;;
    *) exit "$status" ;;
  esac
  echo "Start $attempt did not finish: $cause. Trying again." >&2
  [ -z "$(state)" ] || tpu delete "$name" || true
  sleep "$pause"
done
echo "Error: Gave up after ${MAX_STARTS:-50} starts." >&2
exit 1
