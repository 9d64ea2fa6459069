# What the scripts for other platforms share. Each is run as: SCRIPT [FOLDER [ARGUMENT...]]
#
# It installs into FOLDER unless that is done, and runs its tests. Given arguments, it runs its Python on those instead.
# Without a FOLDER, it uses a temporary one.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
unset PYTHONDONTWRITEBYTECODE  # or each process compiles pandas anew

if (($#)); then
    folder=$(realpath -m "$1")
    shift
    mkdir -p "$folder"
else
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
fi

# What `pip install ".[test]"` asks for, one on each line.
requirements() {
    python - <<'END'
import configparser
setup = configparser.ConfigParser()
setup.read("setup.cfg")
print(*(setup["options"]["install_requires"] + setup["options.extras_require"]["test"]).split(), sep="\n")
END
}

# Installs Debian's packages unless they are there. The scripts may run side by side, and apt may not.
debian() {
    dpkg -s "$@" &> /dev/null || DEBIAN_FRONTEND=noninteractive flock /var/lib/apt \
        sh -c "apt-get update -qq && apt-get install -qq --no-install-recommends $*" > /dev/null
}

tests() {
    its_python -m pytest -q -p no:cacheprovider "$@"
}

example() (
    cd "$(mktemp -d -p "$folder")"
    its_python "$checkout/examples/${1:-lenet}.py"
)

its_python() {
    PYTHONPATH=$checkout "$folder/python/bin/python" "$@"
}

check() {
    example
    tests tests/backends/cpu/test_{process,program}.py tests/snapshots/test_formats.py tests/cli/test_commands.py \
        tests/data/test_{hdf5,stream}.py tests/files/test_tables.py tests/solver/test_survival.py \
        tests/test_{arguments,platforms}.py
}

# A script defines `set_up`, may define its own `its_python` and `check`, and then calls this.
main() {
    [[ -e $folder/installed ]] || set_up
    touch "$folder/installed"
    if (($#)); then its_python "$@"; else check; fi
}
