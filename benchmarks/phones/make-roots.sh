#!/usr/bin/env bash
# Unpacks Debian sid's Mesa into FOLDER/amd64 and FOLDER/arm64, without root, and builds
# build_kernels.c for each. Only the arm64 packages have Mali's stand-in for a kernel driver.
set -euo pipefail
folder=$(realpath -m "$1")
source=$(dirname "$(realpath "$0")")/build_kernels.c
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)

unpack() {
  local state=$folder/apt root=$folder/$1
  rm -rf "$state" "$root" "$folder/logs"
  mkdir -p "$root" "$state"/{lists/partial,archives/partial,none}
  : > "$state/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" \
    > "$state/sources.list"
  local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o Debug::NoLocking=1
             -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
             -o "Dir::Etc::sourcelist=$state/sources.list" -o "Dir::Etc::sourceparts=$state/none"
             -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends mesa-drm-shim mesa-opencl-icd \
    mesa-vulkan-drivers libvulkan-dev opencl-c-headers
  [ "$1" = arm64 ] || (cd "$state/archives" && "${apt[@]}" download qemu-user)
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  ln -s usr/lib "$root/lib"
  rm -rf "$state"
}

[ -L "$folder/amd64/lib" ] || unpack amd64
[ -L "$folder/arm64/lib" ] || unpack arm64
mkdir -p "$folder/include"
for name in CL vulkan vk_video; do ln -sfn "../amd64/usr/include/$name" "$folder/include/$name"; done
gcc -O1 -Wall -rdynamic -I "$folder/include" "$source" -o "$folder/amd64/build_kernels"
aarch64-linux-gnu-gcc -O1 -Wall -rdynamic -I "$folder/include" "$source" -o "$folder/arm64/build_kernels"
