// Every value is a string from JSON, which Typst shows and never runs.
#let sheet = json(bytes(sys.inputs.sheet))
#let (ink, quiet, rule, accent) = (rgb("#1b2430"), rgb("#5a6573"), rgb("#d5dae1"), rgb("#17505f"))
#let labels = sheet.labels
#let name = (sheet.title + " " + sheet.number).trim()
#let label(words) = text(7.5pt, quiet, tracking: 0.06em, upper(words))

#set document(title: name, author: if sheet.seller.name == "" { () } else { sheet.seller.name })
#set text(10pt, ink, font: ("Libertinus Serif", "Noto Serif CJK SC"), number-width: "tabular")
#set text(lang: sheet.language.split("-").first(), dir: ltr)
#set page(
  paper: if sheet.currency in ("USD", "CAD") { "us-letter" } else { "a4" },
  margin: (x: 19mm, top: 20mm, bottom: 22mm),
  footer: context text(8.5pt, quiet, {
    let (here, last) = (counter(page).get(), counter(page).final()).map(it => str(it.first()))
    [#name #h(1fr) #labels.page.replace("{page}", here).replace("{pages}", last)]
  }),
)
#if sys.inputs.xml != "" {
  // "alternative" says that the XML and the pages are the same invoice.
  pdf.attach(
    "factur-x.xml",
    bytes(sys.inputs.xml),
    relationship: "alternative",
    mime-type: "text/xml",
    description: "Factur-X",
  )
}
// A long id has no spaces, and must still wrap.
#show regex("\S{26,}"): word => word.text.clusters().chunks(13).map(array.join).map(box).join(h(0pt))

#let party(heading, one) = if one.name != "" or one.lines.len() > 0 {
  stack(spacing: 7pt, label(heading), (strong(one.name), ..one.lines).join(linebreak()))
}

#grid(
  columns: (1fr, auto),
  column-gutter: 10mm,
  align: bottom,
  [#text(25pt, accent, sheet.title) #h(6pt) #text(13pt, quiet, sheet.number)],
  align(right, stack(
    spacing: 7pt,
    label(sheet.total.at(0)),
    text(17pt, sheet.headline),
  )),
)
#line(length: 100%, stroke: 1pt + accent)
#v(3mm)
#grid(
  columns: (1fr, 1fr, 1.45fr),
  column-gutter: 7mm,
  ..(party(labels.seller, sheet.seller), party(labels.buyer, sheet.buyer)).filter(one => one != none),
  grid.cell(x: 2, grid(
    columns: (auto, 1fr),
    column-gutter: 4mm,
    row-gutter: 6.5pt,
    ..sheet.facts.map(((what, fact)) => (text(quiet, what), fact)).flatten(),
  )),
)
#v(8mm)

#let width = if sheet.taxed { 5 } else { 4 }
#let cells(words, quantity, price, tax, amount, ..style) = (
  (words, quantity, price, ..if sheet.taxed { (tax,) }, amount).map(one => table.cell(..style, one))
)
#let line-of(row, indent) = (
  table.hline(stroke: 0.4pt + rule),
  ..cells(pad(left: indent, row.description), row.quantity, row.price, row.tax_rate, row.amount),
  ..row.details.map(one => cells(
    ..(pad(left: indent + 4mm, one.words), one.quantity, one.price, "", one.amount).map(it => text(9pt, quiet, it)),
    inset: (top: 0pt, bottom: 5.5pt),
  )).flatten(),
)
#let group-of(group) = if group.title == none {
  group.rows.map(row => line-of(row, 0mm))
} else {
  let title = strong(group.title) + text(quiet, "  " + group.subtotal)
  (
    table.hline(stroke: 0.4pt + rule),
    table.cell(colspan: width, title),
    ..group.rows.map(row => line-of(row, 4mm)),
  )
}
#let section(one) = (
  table.header(level: 2, table.cell(colspan: width, inset: (top: 12pt, bottom: 6pt), {
    text(accent, weight: "bold", one.title)
    if one.corrects != none { text(quiet, "  " + labels.first_billed + " " + one.corrects) }
  })),
  ..one.groups.map(group-of).flatten(),
)

#set table.cell(breakable: false)
#table(
  columns: (1fr, ..(auto,) * (width - 1)),
  align: (left, ..(right,) * (width - 1)),
  inset: (x, _) => (left: if x > 0 { 14pt } else { 0pt }, y: 5.5pt),
  stroke: none,
  table.header(
    ..cells(..(labels.description, labels.quantity, labels.price, labels.tax, labels.amount).map(label)),
    table.hline(stroke: 0.7pt + ink),
  ),
  ..sheet.sections.map(section).flatten(),
  table.hline(stroke: 0.7pt + ink),
)
#if sheet.sections.len() == 0 { text(quiet, labels.nothing) }

#align(right, block(breakable: false, grid(
  columns: 2,
  column-gutter: 10mm,
  row-gutter: 8pt,
  align: right,
  ..sheet.sums.map(((what, amount)) => (text(quiet, what), amount)).flatten(),
  ..(sheet.total.at(0) + " " + sheet.currency, sheet.total.at(1)).map(one => text(12pt, strong(one))),
)))

#if sheet.shares.len() > 0 {
  align(right, grid(
    columns: 2,
    column-gutter: 10mm,
    row-gutter: 8pt,
    align: right,
    ..sheet.shares.map(((whose, amount)) => (text(quiet, whose), amount)).flatten(),
  ))
}

#v(8mm)
#for note in sheet.notes { par(note) }
#par(text(9pt, quiet, sheet.footer))
