// The runs' curves, overlaid in small SVG charts.

const [WIDTH, HEIGHT, MARGIN_LEFT, MARGIN, MARGIN_BOTTOM] = [300, 90, 56, 10, 18];
const formatNumber = (value) =>
  value && (Math.abs(value) < 0.001 || Math.abs(value) >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
export const formatKimg = (kimg) => `${Number(kimg.toFixed(3))} kimg`;

function createSvgElement(name, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return node;
}

// `runs` has each run's curves by name, as [kimg, value]. A dashed line marks `snapshotKimg`.
export function createCharts(runs, snapshotKimg, selected) {
  const names = [...new Set(runs.flatMap(Object.keys))];
  const charts = names.map((name) => [name, runs.map((curves) => curves[name] ?? [])]);
  const shown = charts.filter(([, series]) => series.flat().some(([, value]) => value));
  const maxKimg = Math.max(snapshotKimg, ...shown.flatMap(([, series]) => series.map((points) => points.at(-1)?.[0] ?? 0)));
  return shown.map(([name, series]) => createChart(name, series, maxKimg, snapshotKimg, selected));
}

function createChart(name, series, maxKimg, snapshotKimg, selected) {
  const values = series.flat().map(([, value]) => value);
  const [minimum, maximum] = [Math.min(...values), Math.max(...values)];
  const scaleX = (kimg) => MARGIN_LEFT + (kimg / (maxKimg || 1)) * (WIDTH - MARGIN_LEFT - MARGIN);
  const scaleY = (value) =>
    MARGIN + (maximum > minimum ? (maximum - value) / (maximum - minimum) : 0.5) * (HEIGHT - MARGIN - MARGIN_BOTTOM);
  const drawSeries = (points, index) => {
    const [coordinates, style] = [points.map(([kimg, value]) => [scaleX(kimg), scaleY(value)]), { class: `series-${index}` }];
    const ends = coordinates.slice(-1).map(([cx, cy]) => createSvgElement("circle", { cx, cy, r: 2.5, ...style }));
    return [createSvgElement("polyline", { points: coordinates.join(" "), ...style }), ...ends];
  };
  const svg = createSvgElement("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name });
  svg.append(
    createSvgElement("line", { x1: scaleX(snapshotKimg), x2: scaleX(snapshotKimg), y1: 0, y2: HEIGHT - MARGIN_BOTTOM }),
    ...series.flatMap(drawSeries),
    ...[maximum, minimum].map((value) =>
      createSvgElement("text", { x: MARGIN_LEFT - 6, y: scaleY(value) + 4, "text-anchor": "end" }, formatNumber(value)),
    ),
    createSvgElement("text", { x: WIDTH - MARGIN, y: HEIGHT - 4, "text-anchor": "end" }, formatKimg(maxKimg)),
  );
  const [figure, caption, lastValue] = ["figure", "figcaption", "strong"].map((tag) => document.createElement(tag));
  lastValue.className = `series-${selected}`;
  lastValue.textContent = series[selected].length ? formatNumber(series[selected].at(-1)[1]) : "";
  caption.append(name, lastValue);
  figure.append(caption, svg);
  return figure;
}
