"""The style sheet of the audit's page, for a screen and for A4 or Letter paper.

A browser lays out only those hosts and folders that are near the screen, so that a year of a fleet
still opens quickly. The paper's size is left to the printer.
"""

STYLE = """
:root { --within: #17663a; --breach: #b3261e; --unwatched: #855400; --rule: #d5d9de;
  --quiet: #555d66; print-color-adjust: exact; -webkit-print-color-adjust: exact; }
body { font: 14px/1.45 system-ui, "Segoe UI", Helvetica, Arial, sans-serif; color: #1b1f24;
  background: #fff; max-width: 62em; margin: 2.5em auto; padding: 0 1.5em;
  overflow-wrap: anywhere; }
h1 { font-size: 1.8em; margin: 0 0 .6em; }
h2 { font-size: 1.3em; margin: 1.8em 0 .6em; padding-bottom: .25em;
  border-bottom: 2px solid #1b1f24; }
h3 { font-size: 1.05em; margin: 1.4em 0 .3em; }
h3 .quiet { font-weight: 400; margin-left: .5em; }
h4 { font-size: .9em; margin: .9em 0 .1em; }
h2, h3, h4, thead { break-after: avoid; }
tr, li, figure, .together, .notice { break-inside: avoid; }
a { color: inherit; }
ul { margin: .4em 0; padding-left: 1.3em; }
dl { display: grid; grid-template-columns: 8em 1fr; gap: .2em 1em; margin: .8em 0; }
dt, .quiet { color: var(--quiet); }
dd { margin: 0; break-inside: avoid; }
pre { font: .8em/1.4 ui-monospace, Menlo, Consolas, monospace; margin: 0; white-space: pre-wrap; }
.within { --ink: var(--within); --tint: #e4f3e9; }
.breach { --ink: var(--breach); --tint: #fbe6e4; }
.unwatched { --ink: var(--unwatched); --tint: #fdf0cf; }
.badge { color: var(--ink); background: var(--tint); border: 1px solid var(--ink);
  border-radius: .25em; padding: 0 .45em; white-space: nowrap; }
h2 .badge { font-size: .75em; margin-left: .4em; vertical-align: .1em; }
.verdict { font-size: 1.15em; background: var(--tint); border-left: .35em solid var(--ink);
  padding: .7em .9em; }
.verdict .badge { background: #fff; margin-right: .4em; }
.notice { border: 1px solid var(--rule); background: #f6f7f9; padding: .6em .9em; }
table { border-collapse: collapse; width: 100%; font-size: .93em;
  font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .25em 1em .25em 0;
  border-bottom: 1px solid var(--rule); }
th { color: var(--quiet); font-weight: 600; }
thead th { white-space: nowrap; }
.figures :is(th, td):nth-child(n+3), .times :is(th, td):nth-child(3) { text-align: right; }
.figures td:nth-child(n+2), .times td:nth-child(-n+3) { white-space: nowrap; }
.times td:nth-child(-n+3) { width: 1%; }
.references { table-layout: fixed; }
.calendar { table-layout: fixed; font-size: .8em; width: auto; }
.calendar :is(th, td) { text-align: center; padding: .15em 0; border: 1px solid #fff; }
.calendar td { color: var(--ink, var(--quiet)); background: var(--tint, none); width: 2.2em; }
.calendar td.breach, .calendar td.unwatched { font-weight: 700; }
.calendar td.breach { color: #fff; background: var(--breach); }
.calendar td.unwatched { color: #1b1f24; background: #f2bd45; }
.calendar thead th { white-space: normal; overflow-wrap: normal; font-weight: 400; }
.calendar tbody th { text-align: left; padding-right: .8em; min-width: 5.5em; }
header .calendar tbody th { min-width: 17em; font-weight: 400; }
caption, figcaption { caption-side: bottom; text-align: left; color: var(--quiet); }
caption { white-space: pre; padding-top: .3em; }
figure { margin: 1em 0 0; }
figcaption { font-size: .85em; }
figcaption span { margin-right: 1.1em; white-space: nowrap; }
figcaption i { display: inline-block; width: .85em; height: .85em; margin-right: .35em;
  vertical-align: -.08em; background: var(--fill); }
svg { display: block; width: 100%; }
svg path { fill: var(--fill, none); }
figure .bound { --fill: #7fa6cf; }
figure .breach { --fill: var(--breach); }
figure .unbounded { --fill: #f0b1ab; }
figure .unseen { --fill: #fbe3a6; }
figure .unwatched { --fill: #d99a06; }
figure .track { --fill: #eff1f4; }
path.bound { shape-rendering: crispEdges; stroke: var(--fill); stroke-width: .3; }
path.grid { stroke: var(--rule); stroke-width: .7; }
path.limit { stroke: #1b1f24; stroke-width: 1.2; stroke-dasharray: 6 3; }
svg text { font-size: 11px; fill: var(--quiet); }
svg text.limit { fill: #1b1f24; font-size: 10px; }
text.end { text-anchor: end; }
text.middle { text-anchor: middle; }
@media screen {
  .host + .host, .folder + .folder { content-visibility: auto; contain-intrinsic-size: auto 60em; }
}
@page { margin: 16mm 15mm 18mm;
  @bottom-right { content: "Page " counter(page) " of " counter(pages); font: 8pt sans-serif; }
  @bottom-left { content: "phcsyncd: evidence, not proof of compliance"; font: 8pt sans-serif; } }
@media print {
  body { font-size: 9pt; max-width: none; margin: 0; padding: 0; }
  a { text-decoration: none; }
}
"""
