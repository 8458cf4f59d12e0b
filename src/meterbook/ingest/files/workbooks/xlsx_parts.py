"""Finds the sheets of an xlsx file, and writes a workbook of their pieces."""

import posixpath
import shutil
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from meterbook.core.errors import quoted
from meterbook.ingest.files.workbooks import xlsx_pieces
from meterbook.ingest.files.workbooks.sheet_limits import Limits

_LINK = '<Relationship Id="{}" Type="/relationships/{}" Target="{}"/>'


class Package:
    def __init__(self, archive: ZipFile, limits: Limits) -> None:
        self._archive, self._limits, self._unpacked = archive, limits, 0
        self._members = {_plain(member.filename): member for member in archive.infolist()}
        links = self._elements("_rels/.rels", "Relationship") if self._has("_rels/.rels") else []
        self._main = next(
            (link["Target"] for link in links if link["Type"].endswith("/officeDocument")), ""
        )
        self._folder = posixpath.dirname(self._main)

    @property
    def is_xlsx(self) -> bool:
        return bool(self._main) and not _plain(self._main).endswith(".bin")

    def sheets(self) -> dict[str, str]:
        """The part that holds each sheet, by its title."""
        links = f"{self._folder}/_rels/{posixpath.basename(self._main)}.rels"
        targets = {link["Id"]: link["Target"] for link in self._elements(links, "Relationship")}
        return {
            sheet["name"]: posixpath.join(self._folder, targets[sheet["id"]])
            for sheet in self._elements(self._main, "sheet")
        }

    def write_pieces(self, parts: Iterable[str], path: Path) -> list[range]:
        """Each piece is a sheet named by its number. Returns the numbers of each part's pieces."""
        sheets = [self._counted(part) for part in parts]
        shared = {
            name: self._counted(part)
            for name in ("sharedStrings.xml", "styles.xml")
            if self._has(part := f"{self._folder}/{name}")
        }
        numbers, count = [], 0
        with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as copy:
            for name, member in shared.items():
                with (
                    self._archive.open(member) as source,
                    copy.open(name, "w", force_zip64=True) as target,
                ):
                    shutil.copyfileobj(source, target)
            for member in sheets:
                first = count
                with self._archive.open(member) as source:
                    for xml, places in xlsx_pieces.pieces(source, self._limits):
                        copy.writestr(f"{count}.xml", xml)
                        copy.writestr(f"{count}.places", places)
                        count += 1
                numbers.append(range(first, count))
            self._write_contents(copy, count)
        return numbers

    def _write_contents(self, copy: ZipFile, count: int) -> None:
        settings = self._elements(self._main, "workbookPr")
        from_1904 = any(setting.get("date1904") in ("1", "true") for setting in settings)
        sheets = "".join(f'<sheet name="{number}" id="{number}"/>' for number in range(count))
        copy.writestr(
            "workbook.xml",
            f'<workbook><workbookPr date1904="{from_1904:d}"/><sheets>{sheets}</sheets></workbook>',
        )
        main = _LINK.format("main", "officeDocument", "workbook.xml")
        links = "".join(
            _LINK.format(number, "worksheet", f"{number}.xml") for number in range(count)
        )
        copy.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        copy.writestr("_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")

    def _has(self, part: str) -> bool:
        return _plain(part) in self._members

    def _counted(self, part: str) -> ZipInfo:
        """The size may be false, but zipfile reads no more than it says, and then fails."""
        if not self._has(part):
            raise ValueError(f"its part {quoted(part)} is missing")
        member = self._members[_plain(part)]
        self._unpacked += member.file_size
        self._limits.check_unpacked(self._unpacked)
        return member

    def _elements(self, part: str, tag: str) -> list[dict[str, str]]:
        """The attributes of each such element, without their namespaces."""
        with self._archive.open(self._counted(part)) as xml:
            found = ElementTree.parse(xml).iterfind(f".//{{*}}{tag}")
        return [
            {key.rpartition("}")[2]: text for key, text in element.items()} for element in found
        ]


def _plain(part: str) -> str:
    return posixpath.normpath(part.replace("\\", "/")).lstrip("/").lower()
