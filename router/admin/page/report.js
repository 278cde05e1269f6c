// Draws the report that `warmroute analyze` has put into the page.

const report = JSON.parse(byId("report").textContent);
document.title = `${report.file} · warmroute analyze`;
byId("summary").textContent = [
  report.file,
  `${count(report.requests)} requests`,
  `${count(report.prompt_tokens)} prompt tokens`,
  `hit rate ${percent(report.hit_rate, 1)}`,
].join(" · ");
byId("notes").replaceChildren(...report.notes.map((text) => element("li", "", text)));
drawInsight(report, report.seconds ? `over ${duration(report.seconds)} of traffic` : "");
