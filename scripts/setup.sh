# Sourced by the other scripts: makes .venv, installs dsclip with the extras in $1, and activates it.
# The libraries come in the tested versions of constraints.txt.
# With DSCLIP_VENV, another folder takes the place of .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${DSCLIP_VENV:-.venv}
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
. "$venv/bin/activate"
installed="$venv/.installed-${1:-plain}"
if ! cat pyproject.toml constraints.txt | cmp -s - "$installed"; then
    echo "Installing dsclip into $venv. With torch, that takes a few minutes."
    pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".${1:+[$1]}"
    cat pyproject.toml constraints.txt >"$installed"
fi
