"""Makes a folder look as if a user's package were installed in it."""


def offer(site, group, name, target):
    """Whoever has `site` on their path finds the entry point."""
    (metadata := site / "team-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: team\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
