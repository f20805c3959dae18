# shellcheck shell=bash
# Sourced after common.sh. Uses Docker where an engine runs, and otherwise Podman, as root, with
# base images that debootstrap makes, so that no image registry is needed.

if docker info >/dev/null 2>&1; then
  engine() { docker "$@"; }
  container_build() { docker build --network host "$@"; }
  container_run() { docker run --network host "$@"; }
  base_image() { echo "debian:$1-slim"; }
else
  ((EUID == 0)) || fail "needs a Docker engine, or root for Podman and debootstrap"
  need_packages podman runc debootstrap
  engine() { podman --runtime runc "$@"; }
  # The OCI format has no HEALTHCHECK.
  container_build() { engine build --network host --format docker "$@"; }
  container_run() {
    engine run --network host --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 "$@"
  }

  # base_image 12|13: prints the name of an image that, like debian:12-slim, has no manuals.
  base_image() {
    local name=localhost/debian-minbase:$1 tree=${cache:?}/debian-$1
    local -A suites=([12]=bookworm [13]=trixie)
    if ! engine image exists "$name"; then
      step "Making $name"
      rm -rf --one-file-system "$tree"
      debootstrap --variant=minbase "${suites[$1]}" "$tree" >/dev/null || fail "debootstrap failed"
      rm -rf "$tree"/usr/share/{doc,info,locale,man}/* "$tree"/var/{cache/apt,lib/apt/lists}/*
      tar -C "$tree" -c . | engine import --quiet - "$name" >/dev/null
      rm -rf --one-file-system "$tree"
    fi
    echo "$name"
  }
fi
