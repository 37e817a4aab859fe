// Checks a trace with Go's sumdb/note and sumdb/tlog, which share no code with Aegis.
//
// Usage: tlog KEY EXPORT OLD_CHECKPOINT CONSISTENCY_PROOF [INCLUSION_PROOF...]
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func read(path string) string {
	return string(must(os.ReadFile(path)))
}

// tlog.ParseTree takes only Go's own origin, so the three lines are read here.
func open(signed string) tlog.Tree {
	verifier := must(note.NewVerifier(os.Args[1]))
	lines := strings.Split(must(note.Open([]byte(signed), note.VerifierList(verifier))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

// proof gives the number on the last of the head lines, the hashes, and the signed tree.
func proof(path string, head int) (int64, []tlog.Hash, tlog.Tree) {
	body, signed, _ := strings.Cut(read(path), "\n\n")
	lines := strings.Split(body, "\n")
	var hashes []tlog.Hash
	for _, line := range lines[head:] {
		hashes = append(hashes, must(tlog.ParseHash(line)))
	}
	return must(strconv.ParseInt(strings.Fields(lines[head-1])[1], 10, 64)), hashes, open(signed)
}

// export reads tiles. Go's paths also name the height, and call the entries "data".
type export string

func (export) Height() int { return 8 }

func (export) SaveTiles([]tlog.Tile, [][]byte) {}

func (folder export) ReadTiles(tiles []tlog.Tile) (data [][]byte, _ error) {
	for _, tile := range tiles {
		path := strings.NewReplacer("tile/8/data", "tile/entries", "tile/8", "tile").Replace(tile.Path())
		data = append(data, []byte(read(string(folder)+"/"+path)))
	}
	return data, nil
}

func (folder export) records(size int64) (records [][]byte) {
	for first := int64(0); first < size; first += 256 {
		tile := tlog.Tile{H: 8, L: -1, N: first / 256, W: 256}
		if size-first < 256 {
			tile.W = int(size - first)
		}
		for bundle := must(folder.ReadTiles([]tlog.Tile{tile}))[0]; len(bundle) > 0; {
			end := 2 + int(binary.BigEndian.Uint16(bundle))
			records, bundle = append(records, bundle[2:end]), bundle[end:]
		}
	}
	return records
}

func main() {
	folder := export(os.Args[2])
	tree := open(read(os.Args[2] + "/checkpoint"))
	records, hashes := folder.records(tree.N), tlog.TileHashReader(tree, folder)
	for index, record := range records {
		path := must(tlog.ProveRecord(tree.N, int64(index), hashes))
		check(tlog.CheckRecord(path, tree.N, tree.Hash, int64(index), tlog.RecordHash(record)))
	}

	old := open(read(os.Args[3]))
	size, path, extended := proof(os.Args[4], 1)
	check(tlog.CheckTree(path, extended.N, extended.Hash, size, old.Hash))
	for _, file := range os.Args[5:] {
		index, path, tree := proof(file, 2)
		check(tlog.CheckRecord(path, tree.N, tree.Hash, index, tlog.RecordHash(records[index])))
	}
	fmt.Printf("ok: %d records, %d proofs\n", len(records), len(os.Args)-4)
}
