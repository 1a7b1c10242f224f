#!/bin/sh
# usage: deb.sh PROGRAMS OUT
# Packs the hearthd and the ctl in the directory PROGRAMS, and prints the paths of the two packages.
set -eu
umask 022
programs=$(cd "$1" && pwd)
mkdir -p "$2"
out=$(cd "$2" && pwd)
source=$(cd "$(dirname "$0")/.." && pwd)
version=$("$programs/hearthd" --version | sed 's/^hearthd //; s/-/~/')
# Between releases, apt must still see a later build as an upgrade. The time is the last commit's, so a build can be repeated.
seconds=${SOURCE_DATE_EPOCH:-$(git -C "$source" log -1 --format=%ct 2>/dev/null || date +%s)}
[ "$(git -C "$source" describe --exact-match --tags 2>/dev/null)" = "v$version" ] || version=$version+$(date -u -d "@$seconds" +%Y%m%d.%H%M%S)
maintainer="${DEBFULLNAME:-Hearth} <${DEBEMAIL:-hearth@example.org}>"
architecture=$(dpkg --print-architecture)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# dpkg-shlibdeps wants to be in a source package.
mkdir debian
: >debian/control

# stage PACKAGE PROGRAM: the program, its manual pages and its completions.
stage() {
    share=$1/usr/share
    install -D --strip "$programs/$2" "$1/usr/bin/$2"
    mkdir -p "$1/DEBIAN" "$share/man/man1" "$share/doc/$1/docs" "$share/bash-completion/completions" \
        "$share/zsh/vendor-completions" "$share/fish/vendor_completions.d"
    "$programs/$2" manual "$share/man/man1"
    gzip -9n "$share"/man/man1/*
    "$programs/$2" completion bash >"$share/bash-completion/completions/$2"
    "$programs/$2" completion zsh >"$share/zsh/vendor-completions/_$2"
    "$programs/$2" completion fish >"$share/fish/vendor_completions.d/$2.fish"
    cp "$source/README.md" "$source/BUILD.md" "$share/doc/$1/"
    cp "$source"/docs/* "$share/doc/$1/docs/"
    cp "$source/packaging/copyright" "$share/doc/$1/"
    printf '%s (%s) unstable; urgency=medium\n\n  * %s\n\n -- %s  %s\n' "$1" "$version" \
        "Built from Hearth's source; its git history has each change." "$maintainer" "$(date -uR -d "@$seconds")" |
        gzip -9n >"$share/doc/$1/changelog.gz"
}

# pack PACKAGE MORE_DEPENDS: the rest of the control file is on standard input.
pack() {
    libraries=$(dpkg-shlibdeps -O "$1"/usr/bin/* </dev/null)
    {
        echo "Package: $1"
        echo "Version: $version"
        echo "Architecture: $architecture"
        echo "Maintainer: $maintainer"
        echo "Installed-Size: $(du -sk "$1" | cut -f 1)"
        echo "Section: admin"
        echo "Priority: optional"
        echo "Depends: ${libraries#shlibs:Depends=}$2"
        cat
    } >"$1/DEBIAN/control"
    package=$out/$1_${version}_$architecture.deb
    # An earlier build has another name, and apt would be given both.
    rm -f "$out/$1"_*_"$architecture.deb"
    dpkg-deb --root-owner-group -Z"${DEB_COMPRESSION:-xz}" --build "$1" "$package" >/dev/null
    echo "$package"
}

stage hearthd hearthd
unit=hearthd/lib/systemd/system/hearthd.service
install -D -m 644 "$source/packaging/hearthd.service" $unit
sed -i 's|/usr/local/bin/|/usr/bin/|; /^Description=/a Documentation=man:hearthd(1)' $unit
install -D -m 644 "$source/packaging/hearthd.default" hearthd/etc/default/hearthd
echo /etc/default/hearthd >hearthd/DEBIAN/conffiles
install -D -m 644 -t hearthd/usr/share/hearth "$source/packaging/alerts.yml" "$source/packaging/dashboard.json" \
    "$source/packaging/unconfined.conf"
install "$source/packaging/postinst.sh" hearthd/DEBIAN/postinst
install "$source/packaging/prerm.sh" hearthd/DEBIAN/prerm
# libtss2 loads its drivers only when it opens a TPM, so dpkg-shlibdeps does not see them.
pack hearthd ", libtss2-tcti-device0 | libtss2-tcti-device0t64, init-system-helpers (>= 1.52)" <<'END'
Recommends: etcd-server, cryptsetup-bin, e2fsprogs
Suggests: hearth-ctl
Description: node daemon of a Hearth cluster
 hearthd makes this machine a node of a cluster, with an identity that is
 sealed to its TPM, and supervises the services that the cluster gives it.
 A consensus member needs etcd-server.
END

stage hearth-ctl ctl
install -D -m 644 -t hearth-ctl/usr/share/hearth "$source/lib/nodefile/hearth.schema.json"
pack hearth-ctl "" <<'END'
Recommends: hearthd, etcd-server, swtpm, libtss2-tcti-swtpm0 | libtss2-tcti-swtpm0t64, openssh-client
Suggests: cryptsetup-bin, e2fsprogs, kmod, osslsigncode, systemd-boot-efi
Description: command-line client of a Hearth cluster
 ctl makes and runs Hearth clusters. The recommended packages are for its demo
 cluster and for enrolling over SSH, and the suggested ones for building images.
END
