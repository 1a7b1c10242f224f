#!/bin/sh
# kubernetes.sh DIR PROGRAMS BUNDLE KUBERNETES IDLE: one round of the rows kubernetes_*, as root. It prints a line
# `NAME VALUE` for each sample. PROGRAMS has hearthd and ctl, KUBERNETES has kubeadm and kubectl, and IDLE is in seconds.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
dir=$1 programs=$2 bundle=$3 kubernetes=$4 idle=$5 stage=${6:-outside}
group=hearth-bench-$(printf %s "$dir" | cksum | cut -d ' ' -f 1)
token=abcdef.0123456789abcdef

now() { date +%s%3N; }
retry() {
    for _ in $(seq 1200); do
        "$@" >>"$dir/log" 2>&1 && return
        sleep 0.2
    done
    echo "gave up on: $*" >&2
    return 1
}
ctl() { HEARTH_CONFIG_DIR=$dir/owner "$programs/ctl" "$@" >>"$dir/log" 2>&1; }
kubectl() { HOME=$dir KUBECONFIG=$dir/kubeconfig "$kubernetes/kubectl" "$@"; }

# boot NUMBER COMMAND...: a machine at 10.9.0.NUMBER. Its process is then in $machine.
boot() {
    mkdir -p "$dir/$1"
    number=$1
    shift
    HEARTH_SANDBOX=$group-$number sh "$here/../lib/launcher/src/sandbox.sh" "$dir/$number" "10.9.0.$number" "$@" \
        >"$dir/$number/log" 2>&1 &
    machine=$!
}

wait_for_pod() {
    retry kubectl run first --image box:1 --image-pull-policy Never --command -- sleep 9999
    retry kubectl wait pod first --for condition=Ready --timeout 2m
}

# What is resident of a machine's processes, less the pods and their shims.
memory() {
    sleep "$idle"
    grep -l "/$group-$1" /proc/[0-9]*/cgroup | while read -r file; do
        grep -q kubepods "$file" || grep -q containerd-shim "${file%/*}/comm" || cat "${file%/*}/status"
    done | awk '/^VmRSS/ { sum += $2 } END { print sum / 1024 }'
}

measure_hearth() {
    ctl init --role kubernetes-worker --out first.toml
    start=$(now)
    boot 2 "$programs/hearthd" run --state-dir state --config ../first.toml --tpm none --name first
    first=$machine
    ctl takeownership --endpoint 10.9.0.2
    spent=$(($(now) - start))
    ctl artifact push kubernetes "$bundle"
    ctl artifact push box:1 images
    sync
    start=$(now)
    ctl kubernetes enable kubernetes --network routes
    ctl kubernetes import-image box:1
    retry ctl kubernetes kubeconfig --out kubeconfig
    wait_for_pod
    echo "kubernetes_pod_ms $((spent + $(now) - start))"
    echo "kubernetes_mib $(memory 2)"

    ctl token create --auto-approve --out join.toml
    start=$(now)
    boot 3 "$programs/hearthd" run --state-dir state --config ../join.toml --tpm none --name second
    ctl cluster wait --nodes 2
    spent=$(($(now) - start))
    mkdir -p 3/state/data/artifacts
    cp 2/state/data/artifacts/* 3/state/data/artifacts
    sync
    start=$(now)
    ctl node role add kubernetes-worker second
    retry kubectl wait node second --for condition=Ready --timeout 2m
    echo "kubernetes_join_ms $((spent + $(now) - start))"
    kill -KILL "$first" "$machine"
}

measure_peer() {
    rm kubeconfig
    sync
    start=$(now)
    boot 4 sh "$here/${0##*/}" "$dir" "$programs" "$bundle" "$kubernetes" "$idle" peer-first
    retry test -e kubeconfig
    wait_for_pod
    echo "peer_pod_ms $(($(now) - start))"
    echo "peer_node_mib $(memory 4)"
    start=$(now)
    boot 5 sh "$here/${0##*/}" "$dir" "$programs" "$bundle" "$kubernetes" "$idle" peer-second
    retry kubectl wait node second --for condition=Ready --timeout 2m
    echo "peer_join_ms $(($(now) - start))"
}

# The rest runs on a machine of the peer's.
start_containerd() {
    mkdir -p /etc/cni/net.d /etc/containerd
    echo '{"cniVersion": "1.0.0", "name": "peer", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "'"$1"'"}}]}' \
        >/etc/cni/net.d/peer.conflist
    cat >/etc/containerd/config.toml <<END
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "hearth.internal/pause:bundled"
restrict_oom_score_adj = true
cni = { bin_dir = "$bundle/cni" }
END
    containerd &
    retry test -S /run/containerd/containerd.sock
    for image in "$bundle/images/pause.tar" "$dir/box.tar"; do ctr --namespace k8s.io images import "$image"; done
}

# start_node NAME: the kubelet as kubeadm's unit starts it, and kube-proxy once there is an API server.
start_node() {
    retry test -e /var/lib/kubelet/config.yaml
    kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf \
        --config=/var/lib/kubelet/config.yaml --hostname-override="$1" &
    kube-proxy --kubeconfig="$dir/kubeconfig" --hostname-override="$1" --proxy-mode=nftables --conntrack-max-per-core=0 &
}

# Runs the program of a static pod's manifest directly, which spares the peer its images and a wait for the kubelet.
run_manifest() {
    sed -n '/command:/,/image:/s/^    - \([^ ]*\)$/\1/p' "/etc/kubernetes/manifests/$1.yaml" >"$1.words"
    rm "/etc/kubernetes/manifests/$1.yaml"
    xargs -a "$1.words" env &
}

peer_first() {
    start_containerd 10.244.0.0/24 >containerd.log 2>&1 &
    cat >kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: $token}]
nodeRegistration: {name: first, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short)
encryptionAlgorithm: ECDSA-P256
etcd: {local: {dataDir: "$PWD/etcd", imageTag: "$(etcd --version | sed -n 's/^etcd Version: //p')-0"}}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
makeIPTablesUtilChains: false
END
    phase() { kubeadm init phase "$@" --config kubeadm.yaml; }
    phase certs all
    phase kubeconfig all
    phase etcd local
    run_manifest etcd
    phase control-plane all
    run_manifest kube-apiserver
    phase kubelet-start
    cp /etc/kubernetes/super-admin.conf "$dir/kubeconfig"
    retry kubectl get --raw /readyz
    run_manifest kube-controller-manager
    run_manifest kube-scheduler
    start_node first
    phase upload-config all
    phase bootstrap-token
    wait
}

peer_second() {
    start_containerd 10.244.1.0/24 >containerd.log 2>&1 &
    kubeadm join 10.9.0.4:6443 --token $token --discovery-token-unsafe-skip-ca-verification --node-name second \
        --cri-socket unix:///run/containerd/containerd.sock --skip-phases preflight &
    retry test -e /etc/kubernetes/bootstrap-kubelet.conf
    start_node second
    wait
}

case $stage in
outside)
    status=0
    unshare --net --mount --pid --fork --kill-child --mount-proc sh "$0" "$@" inside || status=$?
    for _ in $(seq 100); do
        find /sys/fs/cgroup -depth -type d -path "*/$group-*" -exec rmdir {} + 2>/dev/null && break
        sleep 0.1
    done
    [ $status = 0 ] || tail -n 5 "$dir/log" "$dir"/*/log >&2
    find "$dir" -mindepth 1 -delete
    exit $status
    ;;
inside)
    cd "$dir"
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.9.0.1/24 dev switch
    ip link set switch up
    mkdir -p root/bin
    cp /bin/busybox root/bin/sleep
    umoci init --layout images
    umoci new --image images:box
    umoci insert --image images:box root / >>log
    skopeo copy --quiet oci:images:box docker-archive:box.tar:box:1
    measure_hearth
    measure_peer
    ;;
peer-*)
    export PATH="$bundle/bin:$kubernetes:$PATH" LD_LIBRARY_PATH="$bundle/lib"
    if [ "$stage" = peer-first ]; then peer_first; else peer_second; fi
    ;;
esac
