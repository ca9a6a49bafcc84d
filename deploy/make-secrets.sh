#!/usr/bin/env bash
# Makes what a cluster needs to authenticate: ca.pem, the controller's tls.crt and tls.key, and
# admin.token, reader.token and worker.token. The authority's key is not kept.
# Usage: make-secrets.sh FOLDER CONTROLLER_HOST...
set -euo pipefail

if (($# < 2)); then
  echo "Usage: $0 FOLDER CONTROLLER_HOST..." >&2
  exit 2
fi
names=DNS:localhost,IP:127.0.0.1
for host in "${@:2}"; do
  if [[ $host =~ ^[0-9.]+$ || $host == *:* ]]; then names+=,IP:$host; else names+=,DNS:$host; fi
done
umask 077
mkdir -p -- "$1"
cd -- "$1"
if [[ -e tls.key ]]; then
  echo "$0: $1 has secrets already" >&2
  exit 1
fi

new() { openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 365 "$@"; }
new -keyout ca.key -out ca.pem -subj /CN=lockstep-ca
new -keyout tls.key -out tls.crt -subj /CN=lockstep -CA ca.pem -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext "subjectAltName=$names"
rm ca.key
for role in admin reader worker; do openssl rand -hex 32 >"$role.token"; done
