// Compares and merges JSON values, regardless of the order of their keys.

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const getField = (value, key) => (isObject(value) && Object.hasOwn(value, key) ? value[key] : undefined);
const formatPath = (path) => path.join(" › ") || "the scenario";
const listKeys = (...objects) => [...new Set(objects.flatMap((value) => Object.keys(value ?? {})))];

export function isEqual(left, right) {
  if (Array.isArray(left) && Array.isArray(right))
    return left.length === right.length && left.every((element, index) => isEqual(element, right[index]));
  if (isObject(left) && isObject(right))
    return listKeys(left, right).every((key) => isEqual(getField(left, key), getField(right, key)));
  return left === right;
}

// Return one line of text for each field that differs.
export function describeChanges(before, after, path = []) {
  if (isEqual(before, after)) return [];
  if (isObject(before) && isObject(after))
    return listKeys(before, after).flatMap((key) =>
      describeChanges(getField(before, key), getField(after, key), [...path, key]),
    );
  const field = formatPath(path);
  if (after == null) return [`${field} was removed`];
  return [`${field}: ${before == null ? "" : `${JSON.stringify(before)} → `}${JSON.stringify(after)}`];
}

// Apply the changes from `base` to `local` to `remote`. `onConflict` gets a sentence for each field that both changed.
export function mergeChanges(base, local, remote, onConflict = () => {}, path = []) {
  if (isEqual(base, local) || isEqual(local, remote)) return remote;
  if (isEqual(base, remote)) return local;
  if (isObject(local) && isObject(remote)) {
    const entries = listKeys(remote, local).map((key) => [
      key,
      mergeChanges(...[base, local, remote].map((value) => getField(value, key)), onConflict, [...path, key]),
    ]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  }
  if ([base, local, remote].every((value) => Array.isArray(value ?? []))) {
    const subtract = (left, right) =>
      (left ?? []).filter((element) => !right?.some((other) => isEqual(element, other)));
    return [...subtract(remote, subtract(base, local)), ...subtract(subtract(local, base), remote)];
  }
  const outcome = remote === undefined ? "they removed it, so your edit is dropped" : "your edit replaces theirs";
  onConflict(`You both changed ${formatPath(path)}: ${outcome}.`);
  return remote === undefined ? undefined : local;
}
