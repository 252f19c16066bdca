"""The scripts that are written with no spaces between words, as ranges of a regular expression."""

HAN, KANA, THAI = "\u4e00-\u9fa5", "\u3041-\u30ff\uff66-\uff9f", "\u0e00-\u0e7f"
UNSPACED_BY_LANGUAGE = {"zh": HAN, "ja": f"{HAN}{KANA}\u3005", "th": THAI}
UNSPACED = "".join(UNSPACED_BY_LANGUAGE.values())
