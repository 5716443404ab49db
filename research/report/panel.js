// Draws the series and the arms that the reader chooses. The data comes from panel.py.
"use strict";

const sections = JSON.parse(document.getElementById("panel-data").textContent);
const [study, series, log, armList, plot] = ["study", "series", "log", "arms", "plot"].map(
  (name) => document.getElementById(`panel-${name}`),
);
const dark = matchMedia("(prefers-color-scheme: dark)");
const ARMS_AT_FIRST = 8;
const DASHES = ["solid", "dash", "longdash", "dashdot"]; // For arms that share a colour.
const LIGHTER = { "#333333": "#d0d0d0", "#882255": "#a98bff", "#0072B2": "#4d7cff" };

// Plotly reads tags in its labels, and an arm's name is only text.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const section = () => sections[study.selectedIndex];
const boxes = () => [...armList.querySelectorAll("input")];
const colourOf = (arm) => (dark.matches && LIGHTER[arm.colour]) || arm.colour;

function chooseStudy() {
  const chosen = series.value;
  series.replaceChildren(...section().series.map(({ name }) => new Option(name, name, false, name === chosen)));
  armList.replaceChildren(
    ...section().arms.map((arm, i) => {
      const label = document.createElement("label");
      const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: i < ARMS_AT_FIRST });
      label.append(box, arm.label);
      return label;
    }),
  );
  chooseSeries();
}

function chooseSeries() {
  // As in the figures, positive values that span a wide range start on a logarithmic axis.
  const { name, curves } = section().series[series.selectedIndex];
  const values = curves.flatMap((curve) => curve?.y ?? []).filter((y) => y !== null);
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));
  log.checked = low > 0 && high > 30 * low && !name.endsWith("accuracy");
  draw();
}

function traces(arm, curve, place) {
  const color = colourOf(arm);
  const dash = curve.diverged ? "dot" : DASHES[Math.floor(place / ARMS_AT_FIRST) % DASHES.length];
  const median = {
    x: curve.x,
    y: curve.y,
    name: plain(arm.name),
    mode: curve.x.length > 30 ? "lines" : "lines+markers",
    line: { color, dash, width: 1.6 },
    marker: { size: 4 },
    hovertemplate: "%{y:.4~g}",
  };
  if (!curve.low) return [median];
  const edge = { x: curve.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${color}28` }, median];
}

function draw() {
  const { name, curves } = section().series[series.selectedIndex];
  const data = boxes().flatMap((box, i) => {
    const arm = section().arms[i];
    box.style.accentColor = colourOf(arm);
    box.disabled = !curves[i];
    return box.checked && curves[i] ? traces(arm, curves[i], i) : [];
  });
  const colour = (variable) => getComputedStyle(plot).getPropertyValue(variable).trim();
  const axis = { gridcolor: colour("--rule"), zerolinecolor: colour("--rule"), automargin: true, exponentformat: "e" };
  const layout = {
    // The zoom stays while only the arms change, and the range of steps while the series does.
    xaxis: { ...axis, title: { text: "step" }, hoverformat: ",d", uirevision: `study ${study.selectedIndex}` },
    yaxis: { ...axis, title: { text: plain(name) }, type: log.checked ? "log" : "linear", uirevision: [study.selectedIndex, name, log.checked].join() },
    margin: { l: 10, r: 10, t: 34, b: 10 },
    font: { color: colour("--text"), family: "system-ui, sans-serif" },
    paper_bgcolor: colour("--paper"),
    plot_bgcolor: colour("--paper"),
    hovermode: "x unified",
    hoverlabel: { namelength: 60 },
    modebar: { color: colour("--faint"), activecolor: colour("--text"), bgcolor: colour("--paper") },
    showlegend: false,
  };
  const modeBarButtons = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d"]];
  Plotly.react(plot, data, layout, { responsive: true, displaylogo: false, displayModeBar: true, modeBarButtons });
}

study.append(...sections.map(({ title }) => new Option(title)));
study.parentElement.hidden = sections.length === 1;
study.addEventListener("change", chooseStudy);
series.addEventListener("change", chooseSeries);
for (const control of [log, armList, dark]) control.addEventListener("change", draw);
for (const [name, checked] of [["all", true], ["none", false]]) {
  document.getElementById(`panel-${name}`).addEventListener("click", () => {
    for (const box of boxes()) box.checked = checked;
    draw();
  });
}
chooseStudy();
