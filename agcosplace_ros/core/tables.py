"""Results as rows of a CSV file, shared by `locate` and `replay`."""

from agcosplace_ros.core.records import Result

RESULT_COLUMNS = (
    "image",
    "status",
    "latitude",
    "longitude",
    "altitude_m",
    "heading_deg",
    "sigma_m",
    "heading_sigma_deg",
    "east_m",
    "north_m",
    "note",
)


def escape_spreadsheet_cell(text: str) -> str:
    """Return `text` escaped so that a spreadsheet does not evaluate it as a formula."""
    # A file name need not be valid UTF-8.
    text = text.encode(errors="backslashreplace").decode()
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def format_result_row(name: str, result: Result) -> dict[str, str]:
    """Return every column of `RESULT_COLUMNS`. Unknown values are empty strings."""
    row = dict.fromkeys(RESULT_COLUMNS, "")
    row.update(
        image=escape_spreadsheet_cell(name),
        status=result.status,
        note=escape_spreadsheet_cell(result.note),
    )
    if fix := result.fix:
        row.update(
            latitude=f"{fix.latitude:.8f}",
            longitude=f"{fix.longitude:.8f}",
            altitude_m=f"{fix.altitude_m:.2f}",
            sigma_m=f"{fix.sigma_m:.3f}",
            east_m=f"{fix.east_m:.3f}",
            north_m=f"{fix.north_m:.3f}",
        )
        if fix.heading_deg is not None:
            row["heading_deg"] = f"{round(fix.heading_deg, 2) % 360:.2f}"
        if fix.heading_sigma_deg is not None:
            row["heading_sigma_deg"] = f"{fix.heading_sigma_deg:.2f}"
    return row
