# What the install-* scripts share. Each folder that they make has a note of its contents, written last,
# so one that was left half made, or holds other versions, is made again.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/fairslice

fail() {
    echo "${0##*/}: $1" >&2
    exit 2
}

# Whether the note $1 says $2.
is_current() {
    [[ -f $1 && $(<"$1") == "$2" ]]
}

require_root_on_debian() {
    ((EUID == 0)) || fail "installing packages needs root"
    command -v apt-get >/dev/null || fail "this script needs Debian's apt-get"
}

apt_update() {
    [[ -v lists_are_fresh ]] || apt-get -qq update
    lists_are_fresh=yes
}

# Unpacks the packages that follow into the folder $1, and lists what they need in its .depends. With
# $suite set, they come from that release of Debian, through package lists of their own.
unpack_debian_packages() {
    local folder=$1 packages=("${@:2}") package options=()
    is_current "$folder/.contents" "${packages[*]}" && return
    rm -rf "$folder"
    mkdir -p "$folder/downloads/lists/partial"
    apt_update
    if [[ -v suite ]]; then
        local archive
        archive=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Identifier: Packages' | sed -n 1p)
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive $suite main" \
            >"$folder/downloads/sources.list"
        options=(-o "Dir::Etc::sourcelist=$folder/downloads/sources.list" -o Dir::Etc::sourceparts=/dev/null
            -o "Dir::State::lists=$folder/downloads/lists" -o "Dir::Cache=$folder/downloads")
        apt-get -qq -o APT::Sandbox::User=root "${options[@]}" update
    fi
    # apt's own download user cannot reach into root's home.
    (cd "$folder/downloads" && apt-get -qq -o APT::Sandbox::User=root "${options[@]}" download "${packages[@]}")
    for package in "$folder"/downloads/*.deb; do
        dpkg-deb --extract "$package" "$folder"
        dpkg-deb --field "$package" Depends >>"$folder/.depends"
    done
    rm -r "$folder/downloads"
    echo "${packages[*]}" >"$folder/.contents"
}

# Makes the folder $1, with the note $2, from the packages and micromamba's options that follow.
install_from_conda_forge() {
    local folder=$1 note=$2
    is_current "$folder/.contents" "$note" && return
    command -v micromamba >/dev/null || fail "${folder##*/} comes from conda-forge: install micromamba first"
    rm -rf "$folder"
    micromamba create --quiet --yes --root-prefix "$folder.micromamba" --prefix "$folder" \
        --override-channels --channel conda-forge "${@:3}"
    rm -rf "$folder.micromamba"
    echo "$note" >"$folder/.contents"
}
