#!/usr/bin/env bash
# man-page.sh PROGRAM OUTPUT.gz: PROGRAM.1.in, with the program's own help in place of @HELP@.
set -euo pipefail
program=$1 output=$2
name=$(basename "$program")
template=$(dirname "$0")/$name.1.in

# to_roff [COMMAND]: a line indented by two spaces is a term and its meaning, under a title such as
# "Flags:". Other indented text is kept as it is laid out.
to_roff() {
    sed -e 's/\\/\\e/g' -e 's/^[.'\'']/\\\&&/' -e 's/-/\\-/g' | awk -v command="${1:-}" '
        function plain() { if (laid_out) print ".fi"; laid_out = 0 }
        NR == 1 {
            sub(/^[Uu]sage: /, "")
            print command ? ".SS " command : ".SH SYNOPSIS"
            print "\\fB" $0 "\\fR"
            if (!command) print ".SH DESCRIPTION"
            next
        }
        command && /^Flags of every command:$/ { exit }
        /^$/ { if (laid_out) print ""; else gap = 1; next }
        /^[A-Z][a-z]*( [a-z]+)*:$/ {
            plain()
            sub(/:$/, "")
            if (!command) print ".SS " $0
            else if ($0 != "Flags") print ".PP\n" $0 ":"
            terms = 1
            next
        }
        /^  \\-/ || (terms && /^  [^ ]/) {
            plain()
            sub(/^ +/, "")
            if (!match($0, /  +/) && !match($0, / [a-z]/)) RSTART = length($0) + 1
            print ".TP\n\\fB" substr($0, 1, RSTART - 1) "\\fR"
            $0 = substr($0, RSTART)
            sub(/^ +/, "")
            if ($0 != "") print
            gap = 0
            next
        }
        {
            if (gap) print ".PP"
            gap = terms = 0
            if (/^ / && !laid_out) { print ".nf"; laid_out = 1 }
            if (!/^ /) plain()
            print
        }
        END { plain() }'
}

help=$("$program" --help)
commands=$(sed -n '/^Commands:$/,/^$/s/^  \([a-z-]*\) .*/\1/p' <<<"$help")
{
    echo ".TH ${name^^} 1 \"\" \"$("$program" --version)\""
    sed '/^@HELP@$/,$d' "$template"
    to_roff <<<"$help"
    if [[ -n $commands ]]; then echo ".SH COMMANDS"; fi
    for command in $commands; do
        help=$("$program" "$command" --help)
        to_roff "$command" <<<"$help"
    done
    sed '1,/^@HELP@$/d' "$template"
} | gzip -9n >"$output"
