"""Renders small templates in transformers' Jinja environment, and writes tests/data/jinja_snippets.json.

Each case is [source, text], where the text is null if Jinja raises.
"""

# ruff: noqa: E501 (a snippet is one line)

import json
import random
import struct
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

OUTPUT = Path(__file__).resolve().parents[2] / "tests" / "data" / "jinja_snippets.json"

VARIABLES = {
    "s": " \u3000héllo 日本 🙂\x1f\n",
    "xs": [3, 1, 2],
    "d": {"b": 1, "a": [True, None, 2.0], "items": "key", "é": {}},
    "ms": [
        {"role": "user", "n": 2, "f": {"name": "B"}},
        {"role": "tool", "n": 1, "f": {"name": "a"}},
        {"role": "user"},
    ],
    "big": 2**64 - 1,
}

# Each is printed with {{ }}. They are separated by line breaks and by two spaces.
EXPRESSIONS = r"""
1 + 2 * 3 - 4  7 // 2, -7 // 2, 7 % -2, -7 % 2, 7 / 2, 6 / 2  2 ** 3 ** 2, -2 ** 2, 2 ** -1, 2 ** 63  1 // 0  1 / 0.0
7.5 // 2, -7.5 % 2, 1 // 0.1, 0.0 // -1, 4.0 % -2  true + true, -true, +2, --3, - 1.5  big, -big, big - 1, big > big - 1
1_000, 0x1f, 1e3, 1.5E-3, 0.1 + 0.2, 1e16, 1e15, 1e-4, 1e-5, -0.0, 1e22, 1e23, 5e-324, 2.0 ** -44  1e308 * 10
'a' ~ 1 ~ none ~ u ~ [1]  1 + 2 ~ 3  2 * 3 ~ 4  'a' + 1  'a' + u  [1] + (2,)  'a' 'b' "c"  xs + [4], (1,) + (2,)
'ab' * 2, 2 * 'é', [0] * 3, 'a' * -1, '' * 5  'a' * 1.5  -'a'  ()  (1,)  (1)  [1, 2,]  {'a': 1, 'a': 2, 3: (4, 5),}
{'a': {'b': 1}}  '%s is %d%% %r' % ('a', 5, 'b')  '%s' % xs  '%s %s' % 1  '%s-%s' | format(1, 'b')
'\n\t\\\'\"\x41\u00e9\U0001f642\101\q\0'  '\x4'  ["it's", 'a"b', 'a\'"b', '\n\x7f\x80\xa0\xad\u200bé🙂\U000e0001']
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' < 'b', 'é' > 'z', [1, 2] < [1, 3], (1,) == [1], 'a' <= 'ab'  1 < 'a'
none < 1  u == u, u == none, u != 1, d == d, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}  not 1 == 2, not 0 and 0, not not 3
0 or 'b', 1 and 'c', '' and 1, none or u  1 or u.x, 0 and u.x  'a' if 0 else 'b' if 0 else 'c'  'a' if 0
'é' in s, '' in '', 2 in xs, 'b' in d, 1 in d, 'a' not in ('a',), 1 in u  1 in 'a'  'a' in none  1 < 2 == true and 3
xs[0], xs[-1], xs[3], xs[-4], xs.1, xs[true], xs['a'], xs[none]  s[2], s[-3], s[99], s[-99], s[-1], ''[0]  u[0]  u.a
d.b, d['a'][2], d.z, d['items'], d.a.0, none.a, (1).a  d.z.y  d.items is callable, d['get'] is callable
xs[1:], xs[:-1], xs[::-1], xs[5:], xs[-9:9:2], xs[2:0:-1], xs[:], (1, 2)[1:], xs[none:2]  xs[::0]  u[1:]
s[2:7], s[-5:-2], s[::-1], s[::2], s[9:3], s[-99:3], s[8:2:-2]  s | length, d | length, u | length, xs | count
none | length  s | trim, s.strip(), s.lstrip(), s.rstrip(), 'éèxé'.strip('é'), 'xyax' | trim('xy'), 'a '.strip('')
none | trim, u | trim, xs | trim, ' a '.strip(none), '\u200ba\ufeff' | trim, '\x1c\x85a\xa0\u2028' | trim
s.split(), 'a,b,,c,'.split(','), ''.split(','), ''.split(), ' a b c '.split(none, 1), 'a::b::c'.split('::', maxsplit=1)
' a b c '.rsplit(none, 1), 'aaa'.rsplit('aa'), 'é,b,c'.rsplit(',', 1), ' a '.split(none, 0)  'a'.split('')
'a\nb\r\n\nc\u2028d\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()  xs.split()  'a'.strip(1)
'ab'.startswith('a'), 'ab'.startswith(('x', 'ab')), 'ab'.endswith('a'), ''.endswith('')  'ab'.startswith(['a'])
'aba'.removeprefix('a'), 'aba'.removesuffix('ba'), 'a'.removeprefix('b')  'a'.startswith()  'a'.upper(1)
xs.index(2), (1, 1.0, 2).count(1)  xs.index(9)
s.find('本'), s.find('z'), s.rfind('l'), s.rfind(''), 'aaaa'.count('aa'), 'é日'.count('')
'aXbX'.replace('X', '--'), 'aaa'.replace('a', '', 2), 'é日'.replace('', '-'), 121 | replace(1, 3), ''.replace('', 'x')
'Straße ﬁn ǆ é' | upper, 'ÀB İ ΟΔΟΣ Σ' | lower, 'ßHELLO wORLD' | capitalize, none | upper, 'Ab'.lower(), 'Ab'.upper()
"it's a-b (cD) é_f 1x" | title, "it's a-b (cD) é_f 1x".title(), 'éA B'.capitalize()  ', '.join(['a', 'b'])  ''.join(xs)
'{} {{{}}} {n}'.format(1, 'b', n=none), '{1}{0}'.format('a', 'b')  '{}'.format()  '}'.format()
'a\nb\n\nc\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ', first=true), '' | indent(first=true)
d | string, none | string, u | string, 1.0 | string  '<' + '&' | safe + '"'  '<' ~ '&' | safe  "<'&>" | e | e
d | tojson  d | tojson(indent=2)  d | tojson(indent=0)  xs | tojson(indent='\t')  d | tojson(sort_keys=true)
d | tojson(separators=(',', ':'))  s | tojson(ensure_ascii=true)  '\x7f' | tojson(true)  u | tojson  d | tojson(bad=1)
'"\\/\b\f\n\r\t\x00\x1f\x7f<>&\'é\u2028' | tojson  {1: 2, none: (), 1.5: big, false: []} | tojson(indent=1)
[big * 1e308, big * -1e308, big * 1e308 * 0] | tojson  {(1,): 2} | tojson  xs | map('string') | tojson
u | default('a'), none | default('a'), '' | default('a', true), u | d, u | default(none), 0 | d(1, boolean=true)
'12' | int, ' -3.9 ' | int, 'x' | int, 'x' | int(7), 3.9 | int, none | int, true | int, '0x10' | int, '1e3' | int
'1.5' | float, 2 | float, 'x' | float, '' | float(1), '9007199254740993' | int, -3 | abs, -1.5 | abs  u | int
'é日' | list, d | list, u | list, (1, 2) | list, xs | first, xs | last, 'é日' | last, [] | first, d | first  1 | list
xs | reverse | list, 'é日' | reverse  xs | join, xs | join(', '), ms | join('/', attribute='role'), u | join, d | join(1)
xs | sum, [[1], [2]] | sum(start=[]), ms[:2] | sum('n')  xs | min, xs | max, ['B', 'a'] | min, [] | max
xs | sort, xs | sort(reverse=true), ['b', 'A', 'a', 'B'] | sort, ['b', 'A', 'a', 'B'] | sort(true), 'bAa' | sort(0, 1)
ms[:2] | sort(attribute='f.name') | map(attribute='n') | list  [1, 'a'] | sort  ['a', 'A', 1, 1.0] | unique | list
d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value')  d | items | list, u | items | list  'a' | items | list
d.keys() | list, d.values() | list, d.items() | first, d.get('b'), d.get('z'), d.get('z', 5)  d.pop('b')  xs.append(1)
ms | map(attribute='n') | list, ms | map(attribute='n', default=0) | list, xs | map('string') | map('replace', 1, 9) | list
ms | selectattr('role', 'equalto', 'user') | list | length, ms | rejectattr('n') | list, ms | selectattr('n', 'defined') | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list, none | select | list, xs | select('in', [1]) | list
'y' if [] | select else 'n'  xs | select | length  xs | select('nothing') | list  xs | nothing  1 is nothing
range(3) | list, range(1, 8, 3) | list, range(3, 0, -1) | list, range(-1) | list, range(100000) | length  range(100001)
range(1, 2, 0)  range(1.0)  dict(a=1), dict([('a', 1)], b=2), dict(d, b=0), namespace(d).b, namespace(a=1)['a']
4 is even, 4 is odd, 9 is divisibleby 3, 9 is divisibleby(2), 1 is not in xs, 1 is sameas true, none is sameas none
1 is eq 1, 1 is ne 1, 1 is lt 2, 1 is le 0, 1 is gt 0, 1 is ge 2, not u is defined, -1 is number, xs | length is odd
raise_exception('no')  strftime_now('%%|') ~ strftime_now('%Y-%m-%d') | length  u()  1()  1 +  (1  1 2  a.  [1 2]  $  'a
"""

TEMPLATES = r"""
a⏎  {% if 1 %}⏎  b⏎  {% endif %}⏎c⏎⏎
a  {% if 1 %}  b  {% endif %}  ⏎  {{ 1 }}⏎  {# c #}⏎d
a ⏎ {%- if 1 -%} ⏎ b ⏎ {{- 1 -}} ⏎ {#- c -#} ⏎ {%- endif %}
  {%+ if 1 +%}⏎b{% endif %}⏎  {#+ c +#}⏎{{+ 1 }}
  {% if 1 %}  {% endif %}{{ 1 }}  {% if 1 %}⏎  {% endif %}
{ } {a} %} #} }} {{ '{{ }} {% %}' }} {#-#} {# {{ #}{
a⏎  {% raw %}⏎{{ x }}{% if %}⏎  {% endraw %}⏎b {%- raw -%} c {%- endraw -%} d
{% raw %}a
{# a
{{ 1
{% if 1 %}
{% endif %}
{% for x in xs %}{% endif %}
{% nothing %}
{% if 0 %}{{ 1 | nothing }}{% endif %}ok
{% for x in [0, 1, 2, 3] %}{% if x == 0 %}a{% elif x == 1 %}b{% elif x == 2 %}{% else %}{% if 0 %}{% endif %}d{% endif %}{% endfor %}
{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length }}{% endfor %}
{% for x in xs %}{{ loop.previtem }}<{{ x }}>{{ loop.nextitem }};{% endfor %}{{ x }}{{ loop }}
{% for x in xs if x > 1 %}{{ x, loop.index, loop.last, loop.length }}{% endfor %}
{% set ns = namespace(done=false) %}{% for x in xs if not ns.done %}{{ x }}{% set ns.done = x == 1 %}{% endfor %}
{% for x in xs %}{% for y in 'é日' if loop.first %}{{ loop.index }}{{ y }}{% endfor %}{{ loop.index }}{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for k in d %}{{ k }}{% endfor %}
{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% for x in 1, 2 %}{{ x }}{% endfor %}
{% for a, b in [[1, 2, 3]] %}{% endfor %}
{% for x in none %}{% endfor %}
{% for x in u %}a{% else %}b{% endfor %}{% for x in xs %}{% else %}c{% endfor %}
{% for x in xs %}{% break %}{% else %}a{% endfor %}
{% for x in range(9) %}{% if x is odd %}{% continue %}{% elif x > 5 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% break %}
{% set a = 0 %}{% for x in xs %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}
{% if 1 %}{% set a, b = 1, 2 %}{% endif %}{% set xs = xs[1:] %}{{ a, b, xs }}
{% set ns = namespace(t='', l=[]) %}{% for x in xs %}{% set ns.t = ns.t ~ x %}{% set ns.l = ns.l + [x ~ ''] %}{% set ns.n = x %}{% endfor %}{{ ns.t, ns.l, ns.n }}
{% set a = 'x' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b[1:] + b, b[:-1] + '3', b }}
{% set a = [1] + [2] %}{% set b = a + [3] %}{% for x in xs %}{{ a + [x], b + [x ~ ''] }}{% endfor %}{{ a, b }}
{% set d.a = 1 %}
{% set a %} x{{ 1 }}{% set b = 2 %} {% endset %}{% set c | trim | upper %} y {% endset %}{{ [a, b, c] }}
{% filter upper | replace('A', '-') %}ab{{ 'c' }}{% endfilter %}
{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% set c = 3 %}{% endwith %}{{ a, c }}
a{% generation %}b{{ xs[0] }}{% set q = 1 %}{% endgeneration %}c{{ q }}
{% macro m(a, b=2, c=a) %} {{ a, b, c }} {% endmacro %}{{ m(1) }}{{ m(1, c=3) | trim + '!' }}{{ m() }}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% macro m() %}{{ g }}{{ x }}{% set g = 2 %}{% endmacro %}{% set g = 1 %}{% for x in xs %}{{ m() }}{% endfor %}{{ g }}
{% macro down(n) %}{% if n %}{{ n }}{{ down(n - 1) }}{% endif %}{% endmacro %}{{ down(100) }}
{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}
{% macro add(ns) %}{% set ns.t = ns.t ~ 'x' %}{% endmacro %}{% set ns = namespace(t='') %}{% for x in xs %}{{ add(ns) }}{% endfor %}{{ ns.t }}
{% set ns = namespace() %}{% for x in xs %}{% macro m() %}{{ s }}{% endmacro %}{% set ns.m = m %}{% set y = x ~ '' %}{% endfor %}{{ ns.m() }}
"""

TESTS = "defined undefined none boolean true false integer float number string mapping sequence iterable callable"
SUBJECTS = ["u", "none", "true", "false", "0", "1.0", "''", "xs", "()", "d", "(xs | select)", "namespace()", "range"]


def sources() -> list[str]:
    expressions = [e for line in EXPRESSIONS.strip().split("\n") for e in line.split("  ")]
    expressions += [", ".join(f"{subject} is {test}" for subject in SUBJECTS) for test in TESTS.split()]
    rng = random.Random(0)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(100)]
    floats += [2.0**power for power in range(-1074, 1024, 11)] + [10.0**power / 3 for power in range(-6, 19)]
    expressions += [", ".join(f"{x:.17e}" for x in floats[i : i + 8]) for i in range(0, len(floats), 8)]
    templates = [line.replace("⏎", "\n") for line in TEMPLATES.strip().split("\n")]
    templates += ["a\r\n{% if 1 %}\r\n{{ 'b\r\nc\\\r\nd' }}\r{% endif %}\r\ne\r\n", "a\u3000{{- 1 -}}\xa0b", "", "\n"]
    return ["{{ " + expression + " }}" for expression in expressions] + templates


def render(source: str) -> str | None:
    try:
        return str(_compile_jinja_template(source).render(VARIABLES))
    except Exception:
        return None


def main() -> None:
    cases = ",\n".join(json.dumps([source, render(source)], ensure_ascii=False) for source in sources())
    variables = json.dumps(VARIABLES, ensure_ascii=False)
    OUTPUT.write_text(f'{{"variables": {variables}, "cases": [\n{cases}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
