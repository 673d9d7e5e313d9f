"""Measure the time and peak memory of `egparse parse --dry-run` on a generated feed."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CATEGORIES = ("Tops/Tees", "Tops/Jackets", "Bottoms/Pants", "Bottoms/Shorts", "Dresses", "Shoes")
DESCRIPTION = "A light and breathable style for every day, with flat seams and a relaxed fit. " * 4
# For each format: the filename, the text before the rows, the row template and the text after the rows.
FORMATS = {
    "plain": (
        "feed.csv",
        "id,image,title,category,color\n",
        "{index},images/{index}.jpg,Style {index} Tee,{category},Blue\n",
        "",
    ),
    "magento": (
        "feed.csv",
        "sku,store_view_code,categories,name,description,base_image,small_image,thumbnail_image,"
        "additional_attributes,additional_images" + "".join(f",other_{n}" for n in range(60)) + "\n",
        'S{index},,"Default Category/Women/{category},Default Category/Promotions/Sale",Style {index} Tee,'
        '"{description}",/s/t/{style}.jpg,/s/t/{style}.jpg,/s/t/{style}.jpg,"size=M,color=Blue",'
        '"/s/t/{style}_alt.jpg,/s/t/{style}_back.jpg"' + ",1" * 60 + "\n",
        "",
    ),
    "google-xml": (
        "feed.xml",
        '<rss xmlns:g="http://base.google.com/ns/1.0"><channel>\n',
        "<item><g:id>{index}</g:id><title>Style {index} Tee</title><description>{description}</description>"
        "<g:image_link>images/{index}.jpg</g:image_link><g:price>19.00 EUR</g:price>"
        "<g:product_type>{category}</g:product_type><g:color>Blue</g:color></item>\n",
        "</channel></rss>\n",
    ),
}


def write_feed(directory: Path, format_name: str, row_count: int) -> Path:
    """Write a feed of `row_count` rows. In the Magento format, five sizes share three images."""
    filename, header, row_template, footer = FORMATS[format_name]
    with (directory / filename).open("w") as file:
        file.write(header)
        for index in range(row_count):
            values = {"style": index // 5, "category": CATEGORIES[index % len(CATEGORIES)]}
            file.write(row_template.format(index=index, description=DESCRIPTION, **values))
        file.write(footer)
    return directory / filename


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=FORMATS, action="append", help="defaults to every format")
    arguments = parser.parse_args()

    for format_name in arguments.format or FORMATS:
        with tempfile.TemporaryDirectory() as directory:
            feed = write_feed(Path(directory), format_name, arguments.rows)
            command = ["parse", str(feed), f"{directory}/tables", "--base-url", directory, "--dry-run"]
            start_time = time.monotonic()
            process = subprocess.Popen([sys.executable, "-c", "from flows.cli import main; main()", *command])
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"The dry run ended with wait status {status}.")
            print(
                f"{format_name}: {feed.stat().st_size / 1e6:,.0f} MB, {time.monotonic() - start_time:.0f} s, "
                f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
            )


if __name__ == "__main__":
    main()
