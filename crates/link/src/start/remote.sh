# shellcheck shell=sh disable=SC2154,SC3013,SC3067
# Becomes a rankrun daemon of the right build, fetching the binary from stdin if this host lacks it.
# The parent sets the variables that this does not, and sends nothing until a line that `say` prints asks for it.

say() { printf '\n@rankrun %s\n' "$*"; }
runs() { [ "$("$1" --build-id 2>/dev/null </dev/null)" = "$build" ]; }
intact() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$sum  -" ]; }

# PBS neither counts nor ends a session that it has not been told of. This fails on a host outside the job.
[ ! "$pbs_job" ] || "$attach" -j "$pbs_job" -p $$ </dev/null >/dev/null 2>&1

# On the launcher's own node, that file is the one that the user ran.
[ "${SLURMD_NODENAME:-.}" = "$own_node" ] && runs "$same_path" && exec "$same_path" --daemon

# A shared file system or an installed package. Nothing is even asked whose path another user could have laid.
trusted() {
    [ -x "$1" ] || return
    while set -- "${1%/*}" "$@" && [ "$1" ]; do :; done
    shift
    # Every process that this script spares is one for each host.
    while read -r field _ user _ && [ "$field" != Uid: ]; do :; done </proc/self/status
    foreign=$(find "$@" -prune \( -type l -o ! -user 0 ! -user "$user" -o -perm -o+w ! -perm -1000 \) -print) &&
        [ ! "$foreign" ]
}
trusted "$same_path" && runs "$same_path" && exec "$same_path" --daemon

# A copy that was sent before, and has not been written since its sum was checked. This starts no process.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rankrun
stamp=$cache/checked-$build
if [ -O "$cache" ] && [ ! -L "$cache" ] && [ -O "$stamp" ] && read -r sum <"$stamp"; then
    file=$cache/rankrun-$sum
    [ -O "$file" ] && [ -x "$file" ] && [ "$stamp" -nt "$file" ] && exec "$file" --daemon
fi

installed=$(readlink -f "$(command -v rankrun)") && trusted "$installed" && runs "$installed" && exec "$installed" --daemon

say "lacking $(uname -m)"
read -r sum size || exit
command -v sha256sum >/dev/null || { say unchecked; exit 1; }

# receive FILE: fails on a noexec mount before asking for anything, and on a full disk after taking it all.
receive() {
    : >"$1" && chmod 700 "$1" && [ -x "$1" ] && say send &&
        head -c "$size" | { cat >"$1" || cat >/dev/null; } && intact "$1" && return
    rm -f "$1"
    return 1
}
# become FILE [STAMP]
become() {
    if "$1" --build-id >/dev/null </dev/null; then
        # A crash must not leave the stamp beside half a copy.
        [ ! "$2" ] || { sync "$1" && echo "$sum" >"$2"; } 2>/dev/null
        exec "$1" --daemon
    fi
    say unrunnable
    exit 1
}

# The cache, which hosts may share. A copy that another host is running is not replaced.
file=$cache/rankrun-$sum
if mkdir -p "$cache" 2>/dev/null && [ -O "$cache" ] && [ ! -L "$cache" ] && chmod 700 "$cache"; then
    [ -x "$file" ] && intact "$file" && become "$file" "$stamp"
    if part=$(mktemp "$file.XXXXXX") && receive "$part"; then
        ln "$part" "$file" 2>/dev/null || { [ -x "$file" ] && intact "$file"; } || mv -f "$part" "$file"
        rm -f "$part"
        find "$cache" -type f -atime +30 -mtime +30 -exec rm -f {} + 2>/dev/null
        become "$file" "$stamp"
    fi
fi

# Elsewhere nothing may stay, so the copy is removed before it runs.
for place in "$XDG_RUNTIME_DIR" "$TMPDIR" /tmp /var/tmp /dev/shm; do
    if [ -d "$place" ] && private=$(mktemp -d "$place/rankrun.XXXXXX" 2>/dev/null); then
        if receive "$private/rankrun-$sum"; then
            exec 9<"$private/rankrun-$sum"
            rm -rf "$private"
            become /proc/self/fd/9
        fi
        rmdir "$private"
    fi
done
say homeless
exit 1
